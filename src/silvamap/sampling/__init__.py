"""Labels, samples and spatial splits."""
