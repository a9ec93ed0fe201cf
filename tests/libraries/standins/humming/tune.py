def get_heuristics_config(layer_config, shape_m, use_m_major_input_scale, gemm_type):
    """Tiles that differ between the projections, one of which is no power of two."""
    return {"block_shape": (24 if layer_config.rows > layer_config.columns else 8, 128, 64)}
