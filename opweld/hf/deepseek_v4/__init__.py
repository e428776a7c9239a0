"""Stand-ins for the parts of DeepSeek-V4 whose traced graph would be quadratic, huge, or fixed to one length."""

MODELING = "transformers.models.deepseek_v4.modeling_deepseek_v4"
