import torch


def save_tiny_ddpm(folder, channels=1, side=6, seed=0):
    """A pipeline with random weights, as diffusers saves one."""
    from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel

    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [4]}
        unet = UNet2DModel(
            side, channels, channels, layers_per_block=1, norm_num_groups=2, add_attention=False, **blocks
        )
    pipeline = DDPMPipeline(unet.eval(), DDPMScheduler(variance_type="fixed_small"))
    pipeline.save_pretrained(folder)
    return pipeline
