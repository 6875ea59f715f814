// Runs a file from fxquant.export_torchscript on one made-up image, and prints the scores.
#include <torch/script.h>

#include <iostream>

int main(int count, char** arguments) {
  if (count != 3) {
    std::cerr << "usage: " << arguments[0] << " MODEL.pt IMAGE_SIZE\n";
    return 2;
  }
  auto model = torch::jit::load(arguments[1]);
  const int64_t size = std::stol(arguments[2]);
  auto image = torch::linspace(-2, 2, 3 * size * size).view({1, 3, size, size});
  auto scores = model.forward({image}).toTensor().flatten();
  for (int64_t index = 0; index < scores.size(0); ++index) std::cout << scores[index].item<float>() << "\n";
}
