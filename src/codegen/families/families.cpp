#include "codegen/families/families.h"

#include <algorithm>
#include <bit>

#include "codegen/render/tma.h"

namespace ingot::codegen {
namespace {

class Untuned : public Problem {
 public:
  Untuned(const Family& of, std::string title, Footprint touched, Resources resources,
          std::function<void(Writer&)> members)
      : Problem(of, std::move(title), std::move(touched)),
        resources_(std::move(resources)),
        members_(std::move(members)) {}

  Resources resources(const Candidate& /*candidate*/) const override { return resources_; }

  Rendered render(const Candidate& candidate, const Hints& hints) const override {
    Writer writer(*this, candidate, hints);
    members_(writer);
    return writer.finish();
  }

 private:
  Resources resources_;
  std::function<void(Writer&)> members_;
};

}  // namespace

Variants untuned(const Family& family, std::string name, Footprint footprint, Resources resources,
                 std::function<void(Writer&)> members) {
  return only<Untuned>(family, std::move(name), std::move(footprint), std::move(resources),
                       std::move(members));
}

Variants unless_empty(const Size& size, const View& result, Variants fast,
                      const std::function<Variants()>& plain) {
  if (size.min() > 0 || divisible(product(result.layout.shape()), size)) return fast;
  fast.at(0).when = at_least(size, 1);
  fast.push_back({plain().at(0).problem, at_most(size, 0)});
  return fast;
}

View tma_operand(const View& view, const NodeContext& context) {
  if (tma_can_describe(view)) return view;
  // A repeated matrix is copied once. If it is a weight, that copy is then made by the prepare plan.
  Layout distinct = view.layout;
  for (int axis = 0; axis < distinct.rank() - 2; ++axis) {
    if (!varies_along(distinct, axis)) distinct.axes[axis].clear();
  }
  const View copy = context.copy(view.with(distinct), pitched(distinct.shape(), row_alignment(view.dtype)));
  return copy.with(broadcast(copy.layout, view.layout.shape()));
}

int power_of_two(int64_t least, int most) {
  return static_cast<int>(std::bit_ceil(static_cast<uint64_t>(std::clamp<int64_t>(least, 1, most))));
}

}  // namespace ingot::codegen
