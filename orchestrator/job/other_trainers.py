"""What the keys of kohya's and diffusers' scripts, ai-toolkit, SimpleTuner, OneTrainer and video trainers are here.

Each line starts with names that spaces part. A name with dots counts only in that section, and before the bare one.
"""

_SAME = {
    "pretrained_model_name_or_path name_or_path model_name_or_path base_model_name model.name base_model": "model.path",
    "pretrained_vae_model_name_or_path vae_path ae": "model.vae",
    "base_weights": "model.merge",
    "prediction_type": "model.prediction",
    "training_method": "model.method",
    "network_dim lora_rank lora_dim network_rank network.linear model.lora.linear model.lora.r model.lora.dim": (
        "model.lora.rank"
    ),
    "network_alpha lora_alpha linear_alpha model.alpha": "model.lora.alpha",
    "network_dropout lora_dropout dropout_probability": "model.lora.dropout",
    "lora_layers target_modules lora_target_modules model.targets": "model.lora.targets",
    "peft_type network.type": "model.lora.type",
    "conv_dim network.conv": "model.lora.conv_rank",
    "lokr_decompose_factor": "model.lora.lokr_factor",
    "max_token_length": "model.caption_tokens",
    "rescale_betas_zero_snr rescale_noise_scheduler_to_zero_terminal_snr": "model.zero_terminal_snr",
    "train_text_encoder": "model.lora.text_encoder",
    "network_weights init_lora lora_model_name pretrained_lora_path": "model.lora.init",
    "controlnet_model_name_or_path": "model.controlnet_init",
    "train.guidance_scale model.guidance_scale flux_guidance_value": "model.guidance",
    "train_data_dir instance_data_dir dataset_name image_dir folder_path data_dir data.dir data.folder": "data.path",
    "video_directory image_directory video_jsonl_file": "data.path",
    "target_frames frame_buckets num_frames": "data.frames",
    "framerate frame_rate target_fps": "data.fps",
    "video_column": "data.image_column",
    "validation_num_video_frames validation.num_frames sample.num_frames": "validation.frames",
    "dataset_config_name": "data.subset",
    "num_repeats dataset_repeats": "data.repeats",
    "is_reg is_regularisation_data is_regularization_data": "data.regularization",
    "loss_weight": "data.weight",
    "class_tokens data.prompt data.caption": "data.default_caption",
    "shuffle_caption shuffle_tokens enable_tag_shuffling": "data.shuffle_tags",
    "keep_tokens keep_tags_count": "data.keep_tags",
    "caption_dropout_rate caption_dropout_probability proportion_empty_prompts data.dropout": "data.caption_dropout",
    "flip_aug random_flip enable_random_flip hflip": "data.flip",
    "crop_style": "data.crop",
    "conditioning_image_column": "data.control",
    "control_directory cond_image_column": "data.references",
    "mask_path": "data.mask",
    "unmasked_weight mask_min_value": "data.mask_floor",
    "caption_tag_dropout_rate token_dropout_rate tag_dropout_probability": "data.tag_dropout",
    "max_train_steps max_steps train_steps num_steps total_steps": "train.steps",
    "num_train_epochs max_train_epochs num_epochs max_epochs": "train.epochs",
    "lr unet_lr": "train.learning_rate",
    "lr_scheduler learning_rate_scheduler": "train.lr_schedule",
    "lr_num_cycles lr_scheduler_num_cycles learning_rate_cycles": "train.lr_cycles",
    "lr_scheduler_min_lr_ratio learning_rate_min_factor": "train.lr_floor",
    "text_encoder_lr learning_rate_te": "train.text_encoder_learning_rate",
    "lr_warmup_steps learning_rate_warmup_steps warmup": "train.warmup_steps",
    "optimizer_type": "train.optimizer",
    "adam_weight_decay": "train.weight_decay",
    "adam_epsilon eps": "train.epsilon",
    "clip_grad_norm": "train.max_grad_norm",
    "snr_gamma": "train.min_snr_gamma",
    "offset_noise_weight": "train.noise_offset",
    "discrete_flow_shift flow_schedule_shift flux_schedule_shift": "train.timestep_shift",
    "mixed_precision train_dtype train.dtype": "train.precision",
    "torch_compile": "train.compile",
    "checkpointing_steps checkpoint_step_interval save_steps": "train.checkpoint_every",
    "checkpoints_total_limit rolling_backup_count": "train.keep_checkpoints",
    "save_every_n_steps save_every": "train.snapshot_every",
    "validation_prompt validation_prompts": "validation.prompts",
    "validation_steps validation_step_interval sample_every_n_steps validate_every_n_steps sample_every": (
        "validation.every"
    ),
    "num_validation_images validation.image": "validation.images",
    "validation_num_inference_steps num_inference_steps sample_steps": "validation.inference_steps",
    "validation_guidance validation.guidance sample.guidance_scale cfg_scale": "validation.guidance_scale",
    "validation_seed": "validation.seed",
    "validation_resolution": "validation.size",
    "validation_negative_prompt negative_prompt": "validation.negative_prompt",
    "validation_image": "validation.controls",
    "cache_dir_vae cache_dir_text cache.dir": "cache.path",
    "dataloader_num_workers max_data_loader_n_workers num_workers data.workers": "resources.cpus_per_worker",
    "num_processes num_gpus resources.gpus": "resources.workers",
    "report_to log_with": "tracking.to",
    "tracker_project_name log_tracker_name": "tracking.project",
    "output_dir workspace_dir training_folder": "output",
    "dataset": "data",
    "training": "train",
    "network": "model.lora",
    "sample": "validation",
}

_DIFFERENT = {
    "train_batch_size per_device_train_batch_size data.batch_size": (
        "The samples in one forward pass are train.micro_batch_size, and train.batch_size is that times the "
        "accumulation steps times the GPUs."
    ),
    "gradient_accumulation_steps gradient_accumulation accumulation_steps grad_accum": (
        "Set train.batch_size to the samples in one forward pass (train.micro_batch_size) times this times the GPUs."
    ),
    "config job process": "A job has the sections model, data and train at its top: see docs/migrating.md.",
    "datasets subsets concepts concept_file_name dataset_config data_backend_config": (
        "List the data sets in data.path, each as {path: ..., repeats: ...}."
    ),
    "reg_data_dir class_data_dir with_prior_preservation": (
        "Add the class images to the list in data.path, as {path: ..., regularization: true}."
    ),
    "prior_loss_weight": "Give the class images a weight in data.path, as {path: ..., weight: ...}.",
    "class_prompt": "Give the class images a default_caption in data.path, as {path: ..., default_caption: ...}.",
    "instance_prompt": "Set data.default_caption, which applies only to images without a caption of their own.",
    "balancing": "Set data.repeats, a whole number of draws of each sample in an epoch.",
    "caption_extension caption_extention caption_ext caption_strategy prompt_source": (
        "Files that end in .txt or .caption are found beside the images. In a table or tar, set data.caption_column."
    ),
    "caption_suffix": "Write a caption stage for it, in data.stages.",
    "conditioning_data_dir conditioning_data control_path control_path_1 control_path_2 control_path_3": (
        "Set data.references for an edit model, data.control for a ControlNet, or data.mask for a masked loss."
    ),
    "custom_conditioning_image": "For an edit model, set data.references=-condlabel.",
    "ctrl_img": "Give a prompt its pictures in validation.prompts, as {prompt: ..., references: [...]}.",
    "frame_extraction frame_stride frame_sample video_clip_mode": (
        "A long video gives up to data.clip_variants evenly spaced clips, and each use picks one."
    ),
    "shrink_video_to_frames auto_frame_count max_frames min_frames": (
        "A clip keeps its speed, and takes the longest of data.frames that it fills. A shorter video is skipped."
    ),
    "source_fps": "Each file's own timestamps are read, and it is resampled to data.fps. Remove it.",
    "validation.fps sample.fps": "Sample videos have the rate of data.fps. Remove it.",
    "do_i2v is_i2v": "Choose an image-to-video model, or for Wan 2.2 5B set model.task=image_to_video.",
    "train_high_noise train_low_noise dit_high_noise timestep_boundary switch_boundary_every": (
        "model.path has both experts and their boundary. model.expert is both, high_noise or low_noise."
    ),
    "bucket_no_upscale": "Set data.upscale=false.",
    "color_aug": "Write an image stage for it, in data.stages.",
    "minimum_image_size": "Write a filter for it, in data.stages.",
    "enable_wildcard": "data.caption_lines=true draws one line of a caption file. {a|b} is not expanded.",
    "random_crop enable_crop_jitter": "Set data.crop=random.",
    "center_crop": "Set data.crop=center, which is the default, or data.crop=random.",
    "flip_x": "data.flip=true mirrors half of the draws, and adds no samples to an epoch.",
    "enable_bucket aspect_ratio_bucketing crop_aspect": "Buckets are always on. For squares, set data.max_aspect=1.",
    "min_bucket_reso max_bucket_reso bucket_reso_steps resolution_type data.width data.height": (
        "Buckets have about data.resolution squared in pixels, and data.max_aspect bounds their shape."
    ),
    "v_parameterization force_v_prediction is_v_pred": "Set model.prediction=v_prediction.",
    "v2 is_flux is_xl model_family": "The family is detected from model.path. Remove it.",
    "model_type network_module lora_type": (
        "The family is detected. model.method is full, lora or controlnet, and model.lora.type chooses the adapter."
    ),
    "algo lycoris_config network_args": "Set model.lora.type, model.lora.conv_rank and model.lora.lokr_factor.",
    "use_dora dora_wd lora_decompose": "Set model.lora.type=dora.",
    "block_dims block_alphas conv_block_dims conv_block_alphas network_reg_dims": (
        "Name the layers in model.lora.rank_pattern and model.lora.alpha_pattern, or run 'orchestrator import'."
    ),
    "text_encoder_layer_skip": "Set model.clip_skip to one more than this.",
    "min_timestep max_timestep min_noising_strength max_noising_strength min_denoising_steps max_denoising_steps": (
        "Set train.timestep_range, from 0 for no noise to 1 for pure noise, such as [0, 0.8]."
    ),
    "lr_end": "Set train.lr_floor to this divided by train.learning_rate.",
    "network_train_unet_only train_unet": "Only the denoiser trains, unless model.lora.text_encoder=true. Remove it.",
    "fp8_base fp8_base_unet base_model_precision": "model.quantize holds the frozen base in fp8, int8 or nf4.",
    "blocks_to_swap low_vram": "model.offload keeps blocks in the host's memory, and by default as many as it must.",
    "save_precision output_dtype": "'orchestrator export --dtype' chooses the precision of the weights.",
    "no_half_vae": "Set model.encoder_precision=fp32, which is of the text encoder too.",
    "use_8bit_adam": "Set train.optimizer=adamw8bit.",
    "adam_beta1 adam_beta2 beta1 beta2": "Set both in train.betas, such as [0.9, 0.999].",
    "optimizer_args optimizer_params optimizer_config": "Set train.betas, train.epsilon and train.weight_decay.",
    "use_ema ema ema_config": "Setting train.ema_decay, such as to 0.999, turns the moving average on.",
    "warmup_ratio lr_warmup_ratio warmup_epochs": "Convert it to a number of steps, and set train.warmup_steps.",
    "scale_lr learning_rate_scaler": "The rate is never scaled. Multiply train.learning_rate yourself.",
    "timestep_sampling timestep_type timestep_distribution weighting_scheme sigmoid_scale": (
        "train.timesteps is uniform or logit_normal, whose shape train.logit_mean and train.logit_std give."
    ),
    "loss_type loss_fn loss_function mse_strength mae_strength log_cosh_strength": (
        "train.loss is mse, which others call l2, or huber, or a function of your own such as mine.py:loss."
    ),
    "huber_c huber_strength": "Set train.loss=huber. train.huber_delta is the error at which it turns linear.",
    "masked_loss": "Set data.mask to the folder of the masks.",
    "masked_training": "Set data.mask=-masklabel, and data.mask_floor to the weight of the background.",
    "alpha_mask": "Set data.mask=alpha.",
    "save_every_n_epochs checkpointing_epochs": "Convert it to steps, and set train.snapshot_every.",
    "sample_every_n_epochs validate_every_n_epochs validation_epochs": "Convert it to steps, and set validation.every.",
    "save_last_n_steps save_last_n_epochs max_step_saves_to_keep": (
        "train.keep_checkpoints is the number of checkpoints to keep. Snapshots are never deleted."
    ),
    "save_state backup_after": "A checkpoint is always taken, every train.checkpoint_every steps.",
    "resume resume_from_checkpoint continue_last_backup": "Remove it: the same command carries a run on.",
    "validation_split": "Convert the share to a number of samples, and set validation.holdout.",
    "sample_prompts": "Put the prompts themselves, and not their file, in validation.prompts.",
    "validation.steps": (
        "The steps between validations are validation.every, and those of an image validation.inference_steps."
    ),
    "cache_latents cache_latents_to_disk cache_text_encoder_outputs cache_text_encoder_outputs_to_disk latent_caching "
    "cache_text_embeddings": "The cache is on unless cache.enabled=false. Remove it.",
    "cache_dir": "The encoders' outputs go to cache.path, and downloaded models to the folder that HF_HOME names.",
    "xformers sdpa mem_eff_attn enable_xformers_memory_efficient_attention": "PyTorch picks the kernel. Remove it.",
    "save_model_as output_model_format": "Remove it, and run 'orchestrator export --format kohya' afterwards.",
    "output_name output_model_destination logging_dir": "The model and the logs go to the folder that output names.",
    "learning_rate_te1 learning_rate_te2 text_encoder.lr text_encoder.learning_rate": (
        "Set train.text_encoder_learning_rate: one rate, or one for each CLIP, such as [1e-5, 5e-6]."
    ),
    "max_sequence_length t5xxl_max_token_length weighted_captions "
    "keep_tokens_separator caption_separator caption_dropout_every_n_epochs max_train_samples "
    "rank_dropout module_dropout scale_weight_norms "
    "network_train_text_encoder_only base_weights_multiplier network_weight train_text_encoder_ti "
    "lr_power lr_decay_steps lr_scheduler_power lr_scheduler_args "
    "multires_noise_iterations multires_noise_discount adaptive_noise_scale noise_offset_random_strength "
    "ip_noise_gamma input_perturbation debiased_estimation_loss "
    "noise_scheduler huber_schedule huber_scale "
    "full_fp16 full_bf16 lowram highvram allow_tf32 "
    "vae_batch_size persistent_data_loader_workers num_class_images push_to_hub hub_model_id "
    "sample_sampler sampler": "There is no such setting here. Remove it.",
}

SAME = {name: key for names, key in _SAME.items() for name in names.split()}
"""Our key, where it means the same."""
DIFFERENT = {name: advice for names, advice in _DIFFERENT.items() for name in names.split()}
"""What to do, where none does."""
