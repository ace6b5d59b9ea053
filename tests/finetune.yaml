# A configuration in the shape that Justin Pinkney's main.py reads, at the size of the miniature model.
model:
  base_learning_rate: 1e-4
  target: ldm.models.diffusion.ddpm.LatentDiffusion
  params:
    linear_start: 0.00085
    linear_end: 0.0120
    first_stage_key: image
    cond_stage_key: txt
    cond_stage_trainable: false
    scheduler_config:
      target: ldm.lr_scheduler.LambdaLinearScheduler
      params: {warm_up_steps: [1], cycle_lengths: [10000000000000], f_start: [1.e-6], f_max: [1.], f_min: [1.]}
    unet_config:
      target: ldm.modules.diffusionmodules.openaimodel.UNetModel
      params: {model_channels: 64, use_checkpoint: true}
data:
  target: main.DataModuleFromConfig
  params:
    batch_size: 4
    num_workers: 4
    train:
      target: ldm.data.simple.hf_dataset
      params:
        name: pokemon
        image_transforms:
          - {target: torchvision.transforms.Resize, params: {size: 64, interpolation: 3}}
          - {target: torchvision.transforms.RandomCrop, params: {size: 64}}
          - {target: torchvision.transforms.RandomHorizontalFlip}
    validation:
      target: ldm.data.simple.TextOnly
      params: {captions: [a red star], output_size: 64, n_gpus: 2}
lightning:
  modelcheckpoint:
    params: {every_n_train_steps: 2, save_top_k: -1, monitor: null}
  callbacks:
    image_logger:
      target: main.ImageLogger
      params: {batch_frequency: 2, log_first_step: true, log_images_kwargs: {unconditional_guidance_scale: 3.0}}
  trainer: {benchmark: true, accumulate_grad_batches: 1}
