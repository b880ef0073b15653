from nms_onnx.cli import main

main()
