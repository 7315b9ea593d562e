// Continues a prompt with a quantized language model, without Python. The archive holds all that
// is needed: its tokenizer as an extra file, and the decoding loop as its `generate` method.

#include <torch/csrc/jit/runtime/graph_executor.h>
#include <torch/script.h>

#include <iostream>
#include <stdexcept>
#include <string>
#include <vector>

#include "command_line.h"
#include "tokenizer.h"

int main(int argc, char** argv) try {
  std::vector<std::string> arguments(argv + 1, argv + argc);
  if (auto library = take_option(arguments, "--library")) load_library(*library);
  // An option that is not given keeps the method's default.
  torch::jit::Kwargs options;
  if (auto temperature = take_option(arguments, "--temperature")) {
    options["temperature"] = parse_number<double>(*temperature, "--temperature");
  }
  if (auto top_k = take_option(arguments, "--top-k"))
    options["top_k"] = parse_number<int64_t>(*top_k, "--top-k");
  if (auto top_p = take_option(arguments, "--top-p"))
    options["top_p"] = parse_number<double>(*top_p, "--top-p");
  if (auto min_p = take_option(arguments, "--min-p"))
    options["min_p"] = parse_number<double>(*min_p, "--min-p");
  if (arguments.size() != 2 && arguments.size() != 3) {
    std::cerr << "usage: generate [--library KERNELS.so] [--temperature T] [--top-k K] [--top-p P] "
                 "[--min-p P] MODEL.pt PROMPT [MAX_NEW_TOKENS]\n";
    return 2;
  }
  if (arguments.size() == 3)
    options["max_new_tokens"] = parse_number<int64_t>(arguments[2], "MAX_NEW_TOKENS");

  torch::jit::ExtraFilesMap files{{"tokenizer.json", ""}};
  torch::jit::Module model = torch::jit::load(arguments[0], std::nullopt, files);
  if (files["tokenizer.json"].empty() || !model.find_method("generate")) {
    throw std::runtime_error(arguments[0] +
                             " must hold a tokenizer.json and a generate method, as a language " +
                             "model from `jitquant quantize --hf` does");
  }
  Tokenizer tokenizer(files["tokenizer.json"]);
  std::vector<int64_t> prompt = tokenizer.encode(arguments[1]);
  if (prompt.empty()) throw std::runtime_error("The prompt is empty: the model needs a token to go on from");

  // LibTorch starts from a fixed seed, so each run would draw the same sample.
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  generator.seed();
  c10::InferenceMode inference;
  // The optimizer gains nothing on a quantized graph, and would stall the first tokens for seconds.
  torch::jit::GraphOptimizerEnabledGuard optimizer(false);
  torch::Tensor ids =
      model.get_method("generate")({torch::tensor(prompt).unsqueeze(0)}, options).toTensor()[0];
  for (int64_t i = prompt.size(); i < ids.numel(); ++i) std::cout << tokenizer.decode(ids[i].item<int64_t>());
  std::cout << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
