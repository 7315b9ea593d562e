// Runs a quantized model in LibTorch and prints its five highest scores. Nothing here is special
// to jitquant: a result loads as any TorchScript archive or AOTInductor package does. One for the
// turbo target needs its kernel library first, as a model that uses torchvision's ops needs theirs.

#include <torch/csrc/inductor/aoti_package/model_package_loader.h>
#include <torch/script.h>

#include <algorithm>
#include <fstream>
#include <iostream>
#include <stdexcept>
#include <string>
#include <vector>

#include "command_line.h"

static torch::Tensor read_input(const std::string& path, const std::vector<int64_t>& shape) {
  torch::Tensor input = torch::empty(shape, torch::kFloat32);
  std::ifstream file(path, std::ios::binary);
  if (!file.read(static_cast<char*>(input.data_ptr()), input.nbytes()) || file.peek() != EOF) {
    throw std::runtime_error(path + " must hold exactly " + std::to_string(input.numel()) +
                             " float32 values");
  }
  return input;
}

static torch::Tensor run(const std::string& path, const torch::Tensor& input) {
  c10::InferenceMode inference;
  if (path.ends_with(".pt2")) return torch::inductor::AOTIModelPackageLoader(path).run({input}).at(0);
  return torch::jit::load(path).forward({input}).toTensor();
}

int main(int argc, char** argv) try {
  std::vector<std::string> arguments(argv + 1, argv + argc);
  if (auto library = take_option(arguments, "--library")) load_library(*library);
  if (arguments.size() < 3) {
    std::cerr << "usage: run_model [--library KERNELS.so] MODEL.pt|PACKAGE.pt2 INPUT.f32 SIZE...\n";
    return 2;
  }
  std::vector<int64_t> shape;
  for (size_t i = 2; i < arguments.size(); ++i) shape.push_back(parse_number<int64_t>(arguments[i], "SIZE"));
  torch::Tensor scores = run(arguments[0], read_input(arguments[1], shape)).flatten();

  auto [values, indices] = scores.topk(std::min<int64_t>(5, scores.numel()));
  for (int64_t i = 0; i < values.numel(); ++i) {
    std::cout << indices[i].item<int64_t>() << ' ' << values[i].item<float>() << '\n';
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
