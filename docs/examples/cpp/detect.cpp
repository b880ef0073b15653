// Reads a camera's raw RGB frames from standard input, and prints one line for each detection: the frame's number,
// the class name, the score and the box, with tabs between them. docs/consumers.md shows how to build and run it.
#include <onnxruntime_cxx_api.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <iostream>
#include <stdexcept>
#include <string>
#include <vector>

std::vector<std::string> read_names(const std::string& path) {
  std::ifstream file(path);
  std::vector<std::string> names;
  for (std::string line; std::getline(file, line);) names.push_back(line);
  if (names.empty()) throw std::runtime_error(path + " is missing or empty. Write it with inspect --write-names.");
  return names;
}

// The model records its options as JSON. A model for BGR frames would run too, and give wrong results.
void check_options(const Ort::Session& session, const std::string& path) {
  Ort::AllocatorWithDefaultOptions allocator;
  auto entry = session.GetModelMetadata().LookupCustomMetadataMapAllocated("nms_onnx", allocator);
  std::string record = entry ? entry.get() : "";
  for (auto option : {R"("input":"image")", R"("frame_format":"rgb")", R"("layout":"tensors")"}) {
    if (record.find(option) == std::string::npos) {
      throw std::runtime_error(path + " needs append --input image --frame-format rgb --layout tensors.");
    }
  }
}

// A model written with --fixed-camera has the input `state`, which starts as zeros. For other models this is empty.
Ort::Value make_first_state(const Ort::Session& session) {
  auto inputs = session.GetInputNames();
  size_t index = std::find(inputs.begin(), inputs.end(), "state") - inputs.begin();
  if (index == inputs.size()) return Ort::Value(nullptr);
  auto shape = session.GetInputTypeInfo(index).GetTensorTypeAndShapeInfo().GetShape();
  auto state = Ort::Value::CreateTensor<float>(Ort::AllocatorWithDefaultOptions(), shape.data(), shape.size());
  std::fill_n(state.GetTensorMutableData<float>(), shape[0], 0.0f);
  return state;
}

void print_detections(int frame, const std::vector<Ort::Value>& outputs, const std::vector<std::string>& names) {
  int count = outputs[0].GetTensorData<int32_t>()[0];  // the rows after these are padding
  const float* boxes = outputs[1].GetTensorData<float>();
  const float* scores = outputs[2].GetTensorData<float>();
  const int32_t* classes = outputs[3].GetTensorData<int32_t>();
  // A box is x1, y1, x2, y2 in the frame's pixels. A rotated box is cx, cy, w, h, radians.
  int64_t box_length = outputs[1].GetTensorTypeAndShapeInfo().GetShape()[2];
  for (int i = 0; i < count; i++) {
    if (size_t(classes[i]) >= names.size()) throw std::runtime_error("the labels file has too few names.");
    std::cout << frame << '\t' << names[classes[i]] << '\t' << scores[i];
    for (int j = 0; j < box_length; j++) std::cout << '\t' << boxes[i * box_length + j];
    std::cout << std::endl;
  }
}

int main(int argc, char** argv) try {
  int64_t width = argc == 5 ? std::atoi(argv[3]) : 0, height = argc == 5 ? std::atoi(argv[4]) : 0;
  if (width < 1 || height < 1) throw std::runtime_error("usage: detect MODEL LABELS WIDTH HEIGHT < FRAMES");
  Ort::Env environment(ORT_LOGGING_LEVEL_FATAL);
  environment.DisableTelemetryEvents();
  Ort::Session session(environment, argv[1], Ort::SessionOptions());
  check_options(session, argv[1]);
  auto names = read_names(argv[2]);

  const char* input_names[] = {"image", "state"};
  const char* output_names[] = {"num_dets", "det_boxes", "det_scores", "det_classes", "next_state"};
  const int64_t shape[] = {1, height, width, 3};
  Ort::Value inputs[] = {Ort::Value::CreateTensor<uint8_t>(Ort::AllocatorWithDefaultOptions(), shape, 4),
                         make_first_state(session)};
  bool has_state = inputs[1] != nullptr;
  size_t input_count = has_state ? 2 : 1, output_count = has_state ? 5 : 4;
  auto pixels = reinterpret_cast<char*>(inputs[0].GetTensorMutableData<uint8_t>());

  for (int frame = 0; std::cin.read(pixels, height * width * 3); frame++) {
    auto outputs = session.Run(Ort::RunOptions(), input_names, inputs, input_count, output_names, output_count);
    print_detections(frame, outputs, names);
    if (has_state) inputs[1] = std::move(outputs[4]);  // this frame's `next_state` is the next frame's `state`
  }
  if (std::cin.gcount()) throw std::runtime_error("the input ends inside a frame. Check WIDTH and HEIGHT.");
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 2;
}
