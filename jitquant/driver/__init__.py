"""Takes a model through the passes, and checks what comes out."""
