"""Analysis of a trained policy's messages: their benefit, content and effect, channel impairments, links and UMAP."""
