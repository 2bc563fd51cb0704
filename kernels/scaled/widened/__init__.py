"""MX and NVFP4 on Hopper, for many rows: upcast once, then multiply in bfloat16."""
