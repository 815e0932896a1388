"""From a step number to arrays: order, mixtures, the gather kernel, masks, transforms, formats and state."""
