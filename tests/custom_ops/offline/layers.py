from tests.custom_ops.offline import blank


def norm(width, **more):
    return {"x": blank(64, width), "residual": blank(64, width), "weight": blank(width), "eps": 1e-6, **more}


CALLS = {
    "norm": ("add_rms_norm", lambda: norm(8192), True),
    "norm-wide": ("add_layer_norm", lambda: norm(20000, normalized_shape=(20000,), bias=blank(20000)), True),
    "norm-gated": ("gated_rms_norm", lambda: {"x": blank(64, 4, 128), "gate": blank(64, 8, 128)[:, 4:],
                                              "weight": blank(128), "eps": 1e-6}, True),
    "rope": ("rope", lambda: {"q": blank(1, 8, 64, 128), "k": blank(1, 2, 64, 128), "cos": blank(64, 64),
                              "sin": blank(64, 64), "layout": "interleaved_to_half", "rotary_dim": 64}, True),
    "rope-axial-d72": ("rope", lambda: {"q": blank(1, 16, 64, 72), "k": None, "cos": blank(64, 72),
                                        "sin": blank(64, 72), "layout": "axial"}, True),
    "glu": ("gated_activation", lambda: {"gate": blank(8, 2048), "up": blank(8, 2048), "limit": 7.0}, True),
}  # fmt: skip
