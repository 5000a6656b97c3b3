"""ImageNet networks that give feature maps. `table.py` lists them."""
