"""The configs of tiny models: one named for each family, and others for the features that it leaves out."""

LOCAL, GLOBAL = "sliding_attention", "full_attention"
RECURRENT = "linear_attention"
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256, "rope_theta": 100.0}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.1, 1.3, 1.6, 2.0, 2.5],
    "long_factor": [1.5, 2.0, 3.0, 5.0, 9.0, 17.0],
}
SLIDING = {"use_sliding_window": True, "sliding_window": 21}
GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.1, "residual_multiplier": 0.4, "logits_scaling": 0.7}
EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 3, "intermediate_size": 72}
QWEN3_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 40, "num_hidden_layers": 4}
GEMMA = {"head_dim": 24, "sliding_window": 21, "layer_types": [LOCAL, GLOBAL], "initializer_range": 0.08}
GEMMA3_ROPES = {
    LOCAL: {"rope_type": "default", "rope_theta": 300.0},
    GLOBAL: {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
}
GEMMA3 = GEMMA | {"query_pre_attn_scalar": 40, "rope_parameters": GEMMA3_ROPES}
GEMMA4 = GEMMA | {"global_head_dim": 48, "final_logit_softcapping": 2.0, "hidden_size_per_layer_input": 0}
GEMMA4_SMALL = GEMMA4 | {
    "num_hidden_layers": 5,
    "layer_types": [LOCAL, GLOBAL, LOCAL, LOCAL, GLOBAL],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "vocab_size_per_layer_input": 448,
    "hidden_size_per_layer_input": 20,
}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
MROPE = {"rope_type": "default", "rope_theta": 1e3, "partial_rotary_factor": 0.25}
MROPE |= {"mrope_section": [2, 1, 1], "mrope_interleaved": True}
HYBRID = {"num_hidden_layers": 4, "head_dim": 32, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
HYBRID |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
HYBRID_EXPERTS = HYBRID | QWEN3_EXPERTS | {"shared_expert_intermediate_size": 56}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
QWEN_VISION |= {"patch_size": 2, "num_position_embeddings": 16}

MODELS = {
    "llama": ("llama", {}),
    "tied head": ("llama", {"tie_word_embeddings": True}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "gelu": ("llama", {"hidden_act": "gelu_new"}),
    "llama 3 rope": ("llama", {"rope_parameters": LLAMA3_ROPE | {"rope_theta": 500.0}}),
    "linear rope": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}}),
    "yarn": ("qwen3", {"rope_parameters": YARN, "head_dim": 32}),
    "yarn with every setting": (
        "llama",
        {"rope_parameters": YARN | {"beta_fast": 8, "beta_slow": 2, "mscale": 2.0, "mscale_all_dim": 0.5}},
    ),
    "yarn with its own scale": ("mistral", {"rope_parameters": YARN | {"attention_factor": 0.8, "truncate": False}}),
    "shards": ("llama", {"max_shard_size": "60KB", "num_key_value_heads": 4}),
    "odd sizes": (
        "llama",
        {"hidden_size": 70, "intermediate_size": 99, "num_attention_heads": 7, "num_key_value_heads": 1}
        | {"vocab_size": 333},
    ),
    "mistral": ("mistral", {"sliding_window": 21}),
    "mistral without a window": ("mistral", {"sliding_window": None, "head_dim": 24}),
    "qwen2": ("qwen2", SLIDING | {"max_window_layers": 1}),
    "qwen2 with an unused window": ("qwen2", {"sliding_window": 4, "max_window_layers": 0}),
    "qwen3": ("qwen3", SLIDING | {"head_dim": 80, "layer_types": [LOCAL, GLOBAL]}),
    "smollm3": ("smollm3", SLIDING | {"no_rope_layer_interval": 2, "num_hidden_layers": 3}),
    "smollm3 with a list": ("smollm3", {"no_rope_layers": [0, 1], "attention_bias": True, "mlp_bias": True}),
    "granite": ("granite", GRANITE | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "granitemoe": ("granitemoe", GRANITE | EXPERTS),
    "mixtral": ("mixtral", EXPERTS | {"sliding_window": 21}),
    "qwen3_moe": ("qwen3_moe", QWEN3_EXPERTS | {"mlp_only_layers": [1], "norm_topk_prob": True, "head_dim": 32}),
    "qwen3_moe with a step": ("qwen3_moe", QWEN3_EXPERTS | SLIDING | {"decoder_sparse_step": 2}),
    "qwen3_5": ("qwen3_5_text", HYBRID | {"rope_parameters": MROPE}),
    "qwen3_5 with odd sizes": (
        "qwen3_5_text",
        HYBRID
        | {"linear_num_key_heads": 1, "linear_num_value_heads": 3, "linear_key_head_dim": 20}
        | {"linear_value_head_dim": 37, "linear_conv_kernel_dim": 3, "head_dim": 24, "attention_bias": True}
        | {"layer_types": [GLOBAL, RECURRENT, GLOBAL, RECURRENT]},
    ),
    "qwen3_5 with vision": (
        "qwen3_5",
        {
            "text_config": HYBRID
            | {"linear_num_value_heads": 2, "tie_word_embeddings": True, "rope_parameters": MROPE | YARN},
            "vision_config": QWEN_VISION,
            "tie_word_embeddings": True,
        },
    ),
    "qwen3_5_moe": (
        "qwen3_5_moe_text",
        HYBRID_EXPERTS | {"linear_num_value_heads": 6, "mtp_num_hidden_layers": 1, "stacked": True},
    ),
    "qwen3_5_moe with vision": (
        "qwen3_5_moe",
        {"text_config": HYBRID_EXPERTS | {"num_hidden_layers": 2, "full_attention_interval": 2}}
        | {"vision_config": QWEN_VISION},
    ),
    "qwen3_next": ("qwen3_next", HYBRID_EXPERTS),
    "qwen3_next with dense layers": (
        "qwen3_next",
        HYBRID_EXPERTS | {"mlp_only_layers": [1], "norm_topk_prob": False, "linear_value_head_dim": 24},
    ),
    "phi3": ("phi3", {"sliding_window": 21, "partial_rotary_factor": 0.5}),
    "phi3 with longrope": ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 256}),
    "gpt_oss": ("gpt_oss", EXPERTS | {"head_dim": 16, "sliding_window": 21, "swiglu_limit": 0.9}),
    "gemma3": ("gemma3_text", GEMMA3 | {"final_logit_softcapping": 2.0}),
    "gemma3 with vision": (
        "gemma3",
        {
            "text_config": GEMMA3 | {"final_logit_softcapping": 2.0},
            "vision_config": VISION | {"image_size": 16, "patch_size": 4},
            "mm_tokens_per_image": 4,
        },
    ),
    "gemma4": ("gemma4_text", GEMMA4_SMALL),
    "gemma4 with experts": (
        "gemma4_text",
        GEMMA4
        | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 40}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "use_bidirectional_attention": "vision"},
    ),
    "gemma4 with vision": (
        "gemma4",
        {
            "text_config": GEMMA4_SMALL | {"pad_token_id": 0},
            "vision_config": VISION | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16},
            "audio_config": {
                "hidden_size": 16,
                "num_hidden_layers": 1,
                "num_attention_heads": 2,
                "output_proj_dims": 16,
            },
        },
    ),
}
