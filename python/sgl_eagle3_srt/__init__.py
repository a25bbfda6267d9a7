"""The SGLang side of sgl-eagle3: the only package that imports the engine."""
