"""The family of each of the zoo's detectors whose file does not tell it."""

HEADS = {
    "nanodet_m_320": "nanodet",
    "picodet_s_320": "picodet",
    "retinaface_mnet025": "retinaface",
    "ultraface_rfb320_priors": "ultraface-priors",
    "yolov5n_fp32_3heads": "yolov5-raw",
}
