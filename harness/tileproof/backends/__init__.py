"""The places where a kernel can run."""
