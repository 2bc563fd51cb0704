"""What runs inside a program: tuned ops, and a drop-in `autotune`."""
