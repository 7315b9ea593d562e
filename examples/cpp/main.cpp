// Runs a quantized model in LibTorch and prints its five highest scores. Nothing here is special
// to jitquant: a result loads as any TorchScript archive does.

#include <torch/script.h>

#include <algorithm>
#include <fstream>
#include <iostream>
#include <stdexcept>
#include <string>
#include <vector>

static torch::Tensor read_input(const std::string& path, const std::vector<int64_t>& shape) {
  torch::Tensor input = torch::empty(shape, torch::kFloat32);
  std::ifstream file(path, std::ios::binary);
  if (!file.read(static_cast<char*>(input.data_ptr()), input.nbytes()) || file.peek() != EOF) {
    throw std::runtime_error(path + " must hold exactly " + std::to_string(input.numel()) + " float32 values");
  }
  return input;
}

int main(int argc, char** argv) try {
  if (argc < 4) {
    std::cerr << "usage: run_model MODEL.pt INPUT.f32 SIZE...\n";
    return 2;
  }
  std::vector<int64_t> shape;
  for (int i = 3; i < argc; ++i) shape.push_back(std::stoll(argv[i]));
  torch::Tensor input = read_input(argv[2], shape);

  torch::jit::Module model = torch::jit::load(argv[1]);
  c10::InferenceMode inference;
  torch::Tensor scores = model.forward({input}).toTensor().flatten();

  auto [values, indices] = scores.topk(std::min<int64_t>(5, scores.numel()));
  for (int64_t i = 0; i < values.numel(); ++i) {
    std::cout << indices[i].item<int64_t>() << ' ' << values[i].item<float>() << '\n';
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
