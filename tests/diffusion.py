"""A diffusion model small enough for tests of DiffPure."""

import torch


def save_tiny_ddpm(folder, channels=1, side=6, seed=0):
    """Saves a DDPM pipeline with random weights in `folder`, as diffusers lays one out, and returns it."""
    from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel

    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        unet = UNet2DModel(
            sample_size=side,
            in_channels=channels,
            out_channels=channels,
            down_block_types=["DownBlock2D"],
            up_block_types=["UpBlock2D"],
            block_out_channels=[4],
            layers_per_block=1,
            norm_num_groups=2,
            add_attention=False,
        )
    pipeline = DDPMPipeline(unet.eval(), DDPMScheduler(variance_type="fixed_small"))
    pipeline.save_pretrained(folder)
    return pipeline
