"""The keys of a quantisation config that cannot change what the stored numbers mean, whichever method has them.

They are those that AutoGPTQ, GPTQModel, AutoAWQ, auto-round, ModelOpt, compressed-tensors, AutoFP8, transformers and
Qwen's checkpoints write. A key belongs here only once its writer's source shows that decoding does not depend on it.
"""

_ORIGIN = "autoround_version meta model_file_base_name model_name_or_path producer provider quant_library quant_method"

# A layer is quantised if its tensors are.
_CHOICE_OF_LAYERS = """
    block_name_to_quantize exclude_modules ignore ignored_layers lm_head module_name_preceding_first_block
    modules_in_block_to_quantize modules_to_convert modules_to_not_convert quant_block_list supported_types
    to_quant_block_names
"""

# How the codes were chosen.
_CALIBRATION = """
    act_group_aware amp batch_size cache_block_outputs damp_auto_increment damp_percent dataset enable_minmax_tuning
    enable_norm_bias_tuning enable_quanted_input fallback foem gptaq gradient_accumulate_steps hessian iters
    low_gpu_mem_usage lr minmax_lr model_seqlen mse nsamples observer observer_kwargs pad_token_id seqlen smooth
    smoother static_groups tokenizer train_bs true_sequential
"""

# How activations and the KV cache are rounded. Readers follow what they can of it.
_ACTIVATIONS = """
    act_bits act_data_type act_dynamic act_group_size act_per_tensor act_sym activation activation_scheme
    attention_input_activations input_activations kv_cache_deployment_supported kv_cache_quant_algo
    kv_cache_quantized_layers kv_cache_schema_version kv_cache_scheme output_activations static_attention_dtype
    static_attention_granularity static_kv_dtype static_kv_granularity
"""

# Which kernels another runtime should choose.
_RUNTIME = """
    dequantize disable_exllama do_fuse exllama_config fuse_max_seq_len max_input_length modules_to_fuse run_compressed
    use_cuda_fp16 use_exllama use_optimized_inference
"""

# Each tensor has its own dtype, which is checked.
_DTYPES = "pack_dtype scale_dtype zp_dtype"

HARMLESS = frozenset(" ".join((_ORIGIN, _CHOICE_OF_LAYERS, _CALIBRATION, _ACTIVATIONS, _RUNTIME, _DTYPES)).split())
