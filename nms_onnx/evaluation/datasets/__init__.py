"""Labels and results, as COCO and YOLO tools write them."""
