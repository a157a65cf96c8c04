"""What Capture cannot take is one compiler error."""

import re

PRELUDE = """
#include <lockstep/lockstep.hpp>
namespace ls = lockstep;
using torch::Tensor;
using Net = torch::nn::Linear;
struct Numbered { Tensor x; int label; };
struct Base { Tensor x; };
struct Derived : Base { Tensor y; };
struct Constant { const Tensor x; };
struct Referring { Tensor& x; };
struct Placed { Tensor x; torch::Device device = torch::kCPU; };
struct Widest { Tensor a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p; };
struct Wide { Tensor a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q; };
class Private { Tensor x; };
using Function = Tensor(Net&, const Tensor&);
void by_reference(ls::Trainer<Net, ls::Capture>& trainer, Tensor x, Net net, double beta, Function function) {
  const auto referring = [&](Net&, const Tensor& batch) { return batch * beta; };
  trainer.step(x, std::ref(referring));
  const auto wrapping = [referring, x](Net& n) { return referring(n, x); };
  const auto copying = [x, net, beta, function, all = std::vector{beta}] { return function ? beta : 0; };
  using ls::detail::HoldsNoReference;
  static_assert(!HoldsNoReference<decltype(wrapping)> && !HoldsNoReference<std::function<Function>>);
  static_assert(HoldsNoReference<decltype(copying)> && HoldsNoReference<Function*>);
}
template <class Batch>
void train(ls::Trainer<Net, ls::Capture>& trainer, Batch& batch) {
  const auto loss = [](Net&, const Batch&) { return torch::zeros({}); };
  trainer.step(batch, loss);
  trainer.evaluate(std::vector<int>{}, [](Net&, int) { return torch::zeros({}); });
}
"""

REFUSED = ["int", "Numbered", "Derived", "Constant", "Referring", "Wide", "Private", "std::vector<Numbered>"]
REFUSED += ["std::map<int, Tensor>", "std::pair<Tensor, double>", "std::tuple<Tensor&>", "std::vector<bool>", "Placed"]


def test_each_misuse_is_one_error(check_syntax):
    """A compiler gives each message once in a file, so the concept says which types would have had it."""
    uses = "template void train(ls::Trainer<Net, ls::Capture>&, Numbered&);\n"
    uses += "".join(f"static_assert(!ls::detail::BatchOfTensors<{batch}>);\n" for batch in REFUSED)
    uses += "static_assert(ls::detail::BatchOfTensors<Base> && ls::detail::BatchOfTensors<Widest>);\n"
    uses += "void f(ls::World& w, Net n, torch::optim::SGD& o) {"
    uses += "ls::Trainer<Net, ls::Capture, ls::CrossRankLoss> trainer(w, n, o); }"
    done = check_syntax(PRELUDE + uses, "-fmax-errors=0", "-Wno-unused-command-line-argument")
    errors = re.findall(r"error: (.*)", done.stderr)
    assert len(errors) == 3, errors
    for words in (
        "with Capture, a batch holds only tensors",
        "with Capture, the loss must not capture by reference",
        "Capture cannot be combined with CrossRankLoss",
    ):
        assert sum(f"lockstep: {words}" in error for error in errors) == 1, errors
