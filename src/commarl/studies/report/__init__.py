"""Generating an HTML page, figures and tables from run directories. This package does not import torch."""
