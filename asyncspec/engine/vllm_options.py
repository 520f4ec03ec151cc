"""What becomes of each option of vLLM's that is not a setting here. docs/vllm.md lists them for users.

The names are those of `vllm serve` 0.36, with the older ones that compose files still have.
"""


def _words(text: str) -> list[str]:
    return text.split()


# These tune vLLM's own machinery, or turn on what is always on here. None of them changes an answer.
IGNORED_SWITCHES = _words(
    """
    aggregate_engine_logging allow_deprecated_quantization async_scheduling calculate_kv_scales
    cohere_is_reasoning_model cudagraph_metrics dcp_q_replicate disable_async_output_proc disable_cascade_attn
    disable_chunked_mm_input disable_custom_all_reduce disable_frontend_multiprocessing disable_hybrid_kv_cache_manager
    disable_log_stats disable_mm_preprocessor_cache disable_nccl_for_dp_synchronization enable_auto_tool_choice
    enable_batch_sharded_sampling enable_chunked_prefill enable_cumem_allocator enable_dbo enable_ep_weight_filter
    enable_eplb enable_expert_parallel enable_extensible_kv_cache enable_fault_tolerance enable_flash_late_interaction
    enable_flashinfer_autotune enable_hc_sp enable_layerwise_nvtx_tracing enable_log_deltas enable_log_requests
    enable_logging_iteration_details enable_lora_embedding_modules enable_mamba_cache_stochastic_rounding
    enable_mamba_shared_prefix_checkpoint enable_mfu_metrics enable_mixed_moe_lora_format enable_moe_shared_loras
    enable_nccl_comm_suspend enable_offline_docs enable_prefill_hold enable_prompt_tokens_details enable_reasoning
    enable_request_id_headers enable_shm_tensor_arena enable_tower_connector_lora engine_use_ray
    exclude_tools_when_tool_choice_none fail_on_environ_validation fully_sharded_loras guided_decoding_disable_fallback
    interleave_mm_strings jit_monitor_verbose kv_cache_metrics kv_sharing_fast_prefill language_model_only
    log_error_stack long_prefill_token_threshold_adaptive mm_device_do_normalize mm_encoder_fp8_scale_save_every_wrap
    monokernel multi_step_stream_outputs numa_bind ray_workers_use_nsight release_weight_page_cache
    scheduler_reserve_full_isl shuffle_safetensors_files skip_mm_profiling sleep_mode_offload_cudagraph
    specialize_active_lora speculative_disable_mqa_scorer swa_bounded_replay trust_request_mm_kwargs use_fp64_gumbel
    use_replayssm use_tqdm_on_load use_v2_block_manager worker_use_ray
    """
)
IGNORED_LISTS = _words(
    """
    allowed_media_domains cpu_offload_params cuda_graph_sizes cudagraph_capture_sizes ignore_patterns
    kv_cache_dtype_skip_layers lora_target_modules numa_bind_cpus numa_bind_nodes offload_params
    sleep_preserve_parameter_names
    """
)
IGNORED_VALUES = _words(
    """
    additional_config all2all_backend all2all_timeout_seconds allowed_local_media_path api_server_count
    async_scheduling_depth attention_backend attention_config block_size cache_aware_admission_threshold
    cache_aware_admission_window chat_template_content_format cohere_format compilation_config
    cp_kv_cache_interleave_size cpu_distributed_timeout_seconds cpu_offload_gb custom_histogram_buckets
    data_parallel_address data_parallel_backend data_parallel_coordinator_startup_timeout_seconds data_parallel_rpc_port
    data_parallel_size_local data_parallel_supervisor_port dbo_decode_token_threshold dbo_prefill_token_threshold
    dbo_schedule dcp_comm_backend dcp_kv_cache_interleave_size decode_context_parallel_size
    disable_access_log_for_endpoints distributed_executor_backend distributed_timeout_seconds
    dp_supervisor_probe_failure_threshold dp_supervisor_probe_interval_s dp_supervisor_probe_timeout_s dp_sync_interval
    ec_manager_config elastic_ep_max_dp_size encoder_cache_size endpoint_plugin_stop_timeout engram_config eplb_config
    expert_placement_strategy fault_tolerance_config fingerprint_mode gdn_prefill_backend h11_max_header_count
    h11_max_incomplete_event_size headless_client_handshake_address ir_op_priority jit_monitor_mode kda_decode_backend
    kda_prefill_backend kernel_config kv_cache_metrics_sample kv_offloading_backend kv_offloading_size
    limit_mm_per_prompt linear_backend logits_processor_pattern long_prefill_token_threshold lora_dtype
    lora_split_k_reduction mamba_backend mamba_block_size mamba_cache_dtype mamba_cache_philox_rounds
    mamba_prefill_backend mamba_ssm_cache_dtype mamba_ssu_algorithm master_addr master_port max_async_kv_loads_per_step
    max_context_len_to_capture max_cpu_loras max_cudagraph_capture_size max_expert_lora_rank max_log_len
    max_long_partial_prefills max_lora_cls_labels max_lora_rank max_loras max_num_active_seqs max_num_inflight_kv_loads
    max_num_partial_prefills max_num_scheduled_tokens max_parallel_loading_workers max_seq_len_to_capture
    max_tokenize_tokens media_io_kwargs mm_encoder_attn_backend mm_encoder_attn_dtype mm_encoder_fp8_scale_path
    mm_encoder_fp8_scale_save_margin mm_encoder_fp8_scale_save_path mm_encoder_tp_mode mm_hasher_algorithm
    mm_ipc_gpu_memory_gb mm_processor_cache_gb mm_processor_cache_type mm_processor_device mm_processor_kwargs
    mm_shm_cache_buffer_name mm_shm_cache_max_object_size_mb mm_tensor_ipc model_impl model_loader_extra_config
    moe_backend num_gpu_blocks_override num_lookahead_slots num_scheduler_steps offload_backend offload_group_size
    offload_num_in_group offload_prefetch_step optimization_level per_request_spec_decode_metrics performance_mode
    pp_microbatch_min_tokens preemption_mode prefill_hold_max_wait prefill_hold_ttft_weight prefill_schedule_interval
    prefix_cache_retention_interval prefix_caching_hash_algo prefix_match_unit profiler_config pt_load_map_location
    renderer_num_workers replayssm_buffer_len safetensors_load_strategy safetensors_prefetch_block_size
    safetensors_prefetch_num_threads scheduler_delay_factor show_hidden_metrics_for_version sleep_mode_backend
    sparse_indexer_topk_backend speculative_disable_by_batch_size speculative_draft_tensor_parallel_size
    speculative_max_model_len stream_interval swap_space tokenizer_pool_size tool_strict_level ubatch_size
    video_pruning_method video_pruning_rate watchdog_config watermark
    """
)
IGNORED = frozenset([*IGNORED_SWITCHES, *IGNORED_LISTS, *IGNORED_VALUES])

_OFF = (False,)
# By the reason for a refusal: each option, with the values at which it asks for nothing that is lacking here.
_LIMITS: dict[str, dict[str, tuple[object, ...]]] = {
    "only text is generated": {
        "convert": ("auto", "none"),
        "diffusion_config": (),
        "enable_mm_embeds": _OFF,
        "enable_prompt_embeds": _OFF,
        "mm_encoder_only": _OFF,
        "pooler_config": (),
        "task": ("auto", "generate"),
    },
    "merge the adapter into the model first": {"default_mm_loras": (), "enable_lora": _OFF, "lora_modules": ()},
    "keys and values are not quantized": {"kv_cache_dtype": ("auto", "float16", "bfloat16")},
    "a model is read from its transformers or GGUF files": {
        "code_revision": (),
        "config_format": ("auto", "hf"),
        "disable_sliding_window": _OFF,
        "hf_config_path": (),
        "load_format": ("auto", "hf", "safetensors", "pt", "gguf", "bitsandbytes", "fastsafetensors", "runai_streamer"),
        "model_share_config": (),
        "quantization_config": (),
        "skip_tokenizer_init": _OFF,
        "tokenizer_mode": ("auto", "hf", "slow"),
    },
    "a model is spread only by tensor parallelism and replicas": {
        "data_parallel_external_lb": _OFF,
        "data_parallel_hybrid_lb": _OFF,
        "data_parallel_multi_port_external_lb": _OFF,
        "data_parallel_rank": (),
        "data_parallel_start_rank": (0,),
        "enable_elastic_ep": _OFF,
        "headless": _OFF,
        "nnodes": (1,),
        "node_rank": (0,),
        "pipeline_parallel_size": (1,),
        "prefill_context_parallel_size": (1,),
    },
    "set CUDA_VISIBLE_DEVICES instead": {"device_ids": ()},
    "no plugin is loaded": {
        "io_processor_plugin": (),
        "logits_processors": (),
        "middleware": (),
        "model_class_overrides": (),
        "reasoning_parser_plugin": (),
        "scheduler_cls": (),
        "tool_parser_plugin": (),
        "tool_server": (),
        "worker_cls": ("auto",),
        "worker_extension_cls": (),
    },
    "weights and cache stay within the engine": {
        "checkpoint_prepare_on_startup": _OFF,
        "ec_events_config": (),
        "ec_transfer_config": (),
        "enable_prompt_token_ids": _OFF,
        "enable_sleep_mode": _OFF,
        "kv_events_config": (),
        "kv_transfer_config": (),
        "weight_transfer_config": (),
    },
    "replies cannot be changed in this way": {
        "anthropic_disabled_thinking_effort": ("auto", "none"),
        "aux_output_config": (),
        "enable_in_reasoning": _OFF,
        "enable_per_request_metrics": _OFF,
        "enable_return_routed_experts": _OFF,
        "enable_trace_replay": _OFF,
        "fingerprint_value": (),
        "logprobs_mode": ("raw_logprobs",),
        "masked_token_ids": (),
        "reasoning_config": (),
        "reasoning_effort_map": (),
        "response_role": ("assistant",),
        "return_sampling_mask": _OFF,
        "trust_request_chat_template": _OFF,
        "watermark_config": (),
    },
    "there is no such route or listener": {
        "enable_scale_out": _OFF,
        "enable_server_load_tracking": _OFF,
        "enable_tokenizer_info_endpoint": _OFF,
        "grpc": _OFF,
        "grpc_port": (),
        "mm_tensor_refs_config": (),
        "tokens_only": _OFF,
        "uds": (),
    },
    "the queue is limited by max-waiting-requests": {"max_num_queued_tokens": ()},
    "the log has one format, and there are no traces": {
        "collect_detailed_traces": (),
        "enable_log_outputs": _OFF,
        "log_config_file": (),
        "logging_config": (),
        "otlp_traces_endpoint": (),
    },
}
LIMITED = {name: (values, reason) for reason, options in _LIMITS.items() for name, values in options.items()}

RENAMED = {
    "data_parallel_size": "replicas",
    "device_memory_utilization": "gpu_memory_utilization",
    "kv_cache_memory": "kv_cache_memory_bytes",  # as vLLM's own log shortens it
    "max_num_queued_reqs": "max_waiting_requests",
    "served_model_name": "served_model_names",
    "shutdown_timeout": "drain_seconds",
    "spec_model": "speculative_model",
    "spec_tokens": "num_speculative_tokens",
    "sse_keep_alive_interval": "keep_alive_seconds",
}
# At these values an option is ignored: vLLM's default, or what a checkpoint says of itself.
IGNORED_AT = {
    "data_parallel_size": ["1"],
    "quantization": _words("awq awq_marlin bitsandbytes compressed-tensors fp8 gguf gptq gptq_marlin mxfp4"),
    "sse_keep_alive_interval": ["0"],
}

_IGNORED_FOR_DRAFTS = _words(
    """
    attention_backend disable_by_batch_size disable_mqa_scorer disable_padded_drafter_batch draft_sample_method
    draft_temperature_scale draft_tensor_parallel_size enable_adaptive_verification enforce_eager kv_cache_dtype
    max_model_len moe_backend num_speculative_tokens_per_batch_size quantization suffix_decoding_corpus_tokens
    suffix_decoding_max_cached_requests suffix_decoding_max_spec_factor suffix_decoding_max_tree_depth
    suffix_decoding_min_token_prob use_local_argmax_reduction
    """
)
# Options that are objects: each key, and the option that it stands for. None: it is ignored.
OBJECTS: dict[str, dict[str, str | None]] = {
    "speculative_config": {
        "method": "spec_method",
        "model": "speculative_model",
        "num_speculative_tokens": "num_speculative_tokens",
        "prompt_lookup_max": "ngram_prompt_lookup_max",
        "prompt_lookup_min": "ngram_prompt_lookup_min",
    }
    | dict.fromkeys(_IGNORED_FOR_DRAFTS),
    "structured_outputs_config": {
        "backend": "guided_decoding_backend",
        "disable_additional_properties": "guided_decoding_disable_additional_properties",
        "disable_any_whitespace": "guided_decoding_disable_any_whitespace",
        "disable_fallback": None,
        "enable_in_reasoning": "enable_in_reasoning",
        "reasoning_parser": "reasoning_parser",
        "reasoning_parser_plugin": "reasoning_parser_plugin",
    },
}

# vLLM's spellings of values. Prompt lookup is always on, so asking for it means no draft model.
SYNONYMS: dict[str, dict[str, object]] = {
    "dtype": {"half": "float16", "float": "float32"},
    "guided_decoding_backend": {"guidance": "llguidance", "xgrammar": "llguidance", "lm-format-enforcer": "auto"},
    "hf_token": dict.fromkeys(["True", "true", "False", "false"]),  # the stored one
    "log_level": {"trace": "debug"},
    "max_model_len": {"auto": None, "-1": None},
    "runner": {"generate": "auto"},
    "spec_method": {"ngram_gpu": "ngram"},
    "speculative_model": {"[ngram]": None, "ngram": None, "suffix": None, "": None},
}
