"""Images with boxes and outlines, as COCO, YOLO and Pascal VOC have them."""
