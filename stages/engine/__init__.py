"""What all jobs share: one forward, one sampler, one loop, one scorer."""
