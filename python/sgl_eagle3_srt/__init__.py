"""The SGLang side of sgl-eagle3, and the only package that imports SGLang."""
