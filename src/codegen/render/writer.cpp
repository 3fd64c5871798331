#include "codegen/render/writer.h"

#include <algorithm>
#include <cmath>

#include "base/types.h"

namespace ingot::codegen {
namespace {

constexpr int64_t kMostBlocks = (int64_t{1} << 31) - 1;

std::string indented(const Names& lines) {
  std::string text;
  for (const std::string& line : lines) text += "  " + line + "\n";
  return text;
}

}  // namespace

std::string stored_type(DType dtype) { return std::string(traits_of(dtype).device_name); }
std::string computed_type(DType dtype) { return is_storage(dtype) ? "float" : stored_type(dtype); }
std::string sum_type(DType dtype) { return is_float(dtype) ? computed_type(dtype) : "i64"; }
int sum_bytes(DType dtype) { return sum_type(dtype) == "float" ? 4 : 8; }

std::string literal(double value, DType dtype) {
  const std::string type = computed_type(dtype);
  if (!is_float(dtype)) return formatted("convert<{}>({})", type, literal(value, DType::F64));
  const bool is_double = dtype == DType::F64;
  const double rounded = is_double ? value : static_cast<float>(value);
  if (std::isnan(rounded)) return type + "{not_a_number()}";
  if (std::isinf(rounded)) return type + (rounded < 0 ? "{-infinity()}" : "{infinity()}");
  std::string digits = is_double ? formatted("{}", value) : formatted("{}", static_cast<float>(value));
  if (digits.find_first_of(".e") == std::string::npos) digits += ".0";
  return digits + (is_double ? "" : "F");
}

std::string parameters(const Names& coordinates) { return "Index " + join(coordinates, ", Index "); }

Names as_lambda(const std::string& name, const std::string& parameters, const Names& body) {
  Names statements{formatted("const auto {} = [&]({}) {{", name, parameters)};
  for (const std::string& statement : body) statements.push_back("  " + statement);
  statements.emplace_back("};");
  return statements;
}

void render_element(Writer& writer, const Machine& machine, DType dtype, const Shape& rows) {
  writer.alias("Element", stored_type(dtype));
  const auto is_ragged = [&](const Size& row) { return !divisible(bytes_for(dtype, row), 16); };
  writer.flag("ragged", std::ranges::any_of(rows, is_ragged));
  if (!machine.has_mfma())
    writer.typed("Arithmetic", "arithmetic", formatted("Arithmetic::{}", machine.arithmetic_for(dtype)));
}

void Writer::typed(const std::string& type, const std::string& name, const std::string& value) {
  config_.push_back(formatted("static constexpr {} {} = {};", type, name, value));
  settings_.push_back({name, value});
}

void Writer::alias(const std::string& name, const std::string& type) {
  config_.push_back(formatted("using {} = {};", name, type));
  settings_.push_back({name, type});
}

void Writer::aggregate(const std::string& type, const std::string& name,
                       const std::vector<plan::Setting>& members) {
  config_.push_back(formatted("static constexpr {} {}{{{{", type, name));
  for (const auto& [member, value] : members) config_.push_back(formatted("    .{} = {},", member, value));
  config_.emplace_back("}};");
  settings_.insert(settings_.end(), members.begin(), members.end());
}

void Writer::section(const std::string& name, const std::function<void()>& render) {
  config_.push_back(formatted("struct {} {{", name));
  size_t line = config_.size();
  for (render(); line < config_.size(); ++line) config_[line].insert(0, "  ");
  config_.emplace_back("};");
}

void Writer::member(const std::string& declaration) { members_.push_back(declaration); }
void Writer::lanes(int count) { member(formatted("static constexpr int lanes = {};", count)); }

void Writer::function(const std::string& signature, const Names& statements) {
  if (statements.size() == 1) {
    member(formatted("INGOT_DEVICE {} const {{ {} }}", signature, statements[0]));
    return;
  }
  member(formatted("INGOT_DEVICE {} const {{", signature));
  for (const std::string& statement : statements) member("  " + statement);
  member("}");
}

void Writer::size_function(const std::string& name, const Size& value) {
  function(formatted("Index {}()", name), {formatted("return {};", size(value))});
}

void Writer::live_function(const Size& extent) {
  const std::optional<Live>& live = problem_.footprint.live;
  flag("counted", live.has_value());
  if (!live) return size_function("live", extent);
  cover(extent);
  const std::string count = load(live->count.flattened(), {"0"}, 1);
  function("Index live()",
           {"wait_for_earlier_kernels();", formatted("return Index({}.lane[0]) * {};", count,
                                                     size(exact_div(extent, live->bound).value()))});
}

void Writer::load_function(const std::string& name, const View& view, const Names& coordinates, int lanes,
                           int axis) {
  function(formatted("Vec<{}, {}> {}({})", stored_type(view.dtype), lanes, name, parameters(coordinates)),
           {formatted("return {};", load(view, coordinates, lanes, axis))});
}

void Writer::overflow_function(int fault, const std::string& name) {
  const std::string word = error_word();
  function(formatted("void {}()", name), {formatted("report_fault({}, {});", word, integer(fault))});
}

void Writer::write_function(const View& view, const Names& coordinates, int lanes, int overflow_fault,
                            const std::string& name) {
  Names statements{formatted("store({}, values);", address(view, coordinates, true))};
  if (overflow_fault != 0) {
    overflow_function(overflow_fault);
    statements.emplace_back("if (overflows_f16(values)) report_overflow();");
  }
  member("template <class Values>");
  function(formatted("void {}({}, const Values& values)", name, parameters(coordinates)), statements);
  if (!is_vector(view.layout, view.layout.rank() - 1, lanes))
    fail(ErrorKind::Internal, "a store of {} lanes is misaligned", lanes);
}

void Writer::prefetch_functions(bool prefetches) {
  const Access next =
      prefetches && hints_.next_weights ? *hints_.next_weights : Access{*problem_.streamed_weights()};
  prefetched_ = next.view.buffer;
  const plan::Pointer start{next.view.buffer,
                            next.bytes == 0 ? 0 : bytes_for(next.view.dtype, next.view.layout.offset)};
  function("const char* next_weights()", {formatted("return {};", add_field("const char*", 'p', start))});
  function("u32 next_bytes()", {formatted("return {};", add_field("u32", 's', plan::Integer{next.bytes}))});
}

void Writer::direction_function() {
  const plan::Integer backwards{hints_.backwards ? 1 : 0};
  function("bool backwards()",
           {formatted("return {};",
                      problem_.can_reverse() ? add_field("u32", 's', backwards) + " != 0" : "false")});
}

void Writer::tensor_map(const std::string& name, plan::TensorMap map, bool is_written) {
  check_declared(map.base.buffer, is_written);
  map.rounds_to_tf32 = rounds_floats_ && map.dtype == DType::F32 && !is_written;
  fields_.push_back({"TensorMap", name, std::move(map)});
}

// Scheduling and memory planning have trusted the footprint.
void Writer::check_declared(int buffer, bool is_written) const {
  const auto declares = [&](const Access& each) {
    return each.view.buffer == buffer && each.is_written == is_written;
  };
  if (std::ranges::none_of(problem_.footprint.accesses, declares))
    fail(ErrorKind::Internal, "the kernel {} touches a buffer that its problem does not declare",
         problem_.name);
}

std::string Writer::add_field(const std::string& type, char prefix, plan::Argument argument) {
  const auto count =
      std::ranges::count_if(fields_, [&](const Field& field) { return field.name[0] == prefix; });
  fields_.push_back({type, formatted("{}{}", prefix, count), std::move(argument)});
  return fields_.back().name;
}

// Half the range of 32 bits is left for offsets' signs, and half of the rest for tiles that overshoot.
void Writer::cover(const Size& extent) {
  wide_ = wide_ || std::max(extent.max(), -extent.min()) > int64_t{1} << 30;
}

std::string Writer::size(const Size& value) {
  cover(value);
  if (value.is_constant()) return to_string(value);
  for (const Field& field : fields_) {
    if (field.type == "Index" && std::get<plan::Integer>(field.argument).value == value) return field.name;
  }
  return add_field("Index", 's', plan::Integer{value});
}

std::string Writer::integer(const Size& value) { return add_field("i64", 's', plan::Integer{value, 8}); }
std::string Writer::error_word() { return add_field("u32*", 'p', plan::ErrorWord{}); }

std::string Writer::digit(const std::string& coordinate, const Axis& axis, size_t mode) {
  Size inner = 1;
  for (size_t i = mode + 1; i < axis.size(); ++i) inner = inner * axis[i].size;
  std::string text = coordinate;
  if (inner != 1) text += " / " + size(inner == 0 ? 1 : inner);
  if (mode > 0) text += " % " + size(axis[mode].size == 0 ? 1 : axis[mode].size);
  return text;
}

std::string Writer::offset(const Layout& layout, const Names& coordinates) {
  cover(layout.span());
  cover(product(layout.shape()));
  Names terms;
  for (int axis = 0; axis < layout.rank(); ++axis) {
    for (size_t i = 0; i < layout.axes[axis].size(); ++i) {
      const Size& stride = layout.axes[axis][i].stride;
      if (stride == 0) continue;
      terms.push_back(digit(coordinates[axis], layout.axes[axis], i) +
                      (stride == 1 ? "" : " * " + size(stride)));
    }
  }
  return formatted("Offset({})", terms.empty() ? "0" : join(terms, " + "));
}

std::string Writer::pointer(const View& view, bool is_written) {
  check_declared(view.buffer, is_written);
  const std::string type = formatted("{}{}*", is_written ? "" : "const ", stored_type(view.dtype));
  // A slice of nothing may start past its buffer's end, and the loader refuses such a pointer.
  const Size offset = product(view.layout.shape()).max() == 0 ? 0 : view.layout.offset;
  return add_field(type, 'p', plan::Pointer{view.buffer, bytes_for(view.dtype, offset)});
}

std::string Writer::address(const View& view, const Names& coordinates, bool is_written) {
  const std::string base = pointer(view, is_written);
  return formatted("{} + {}", base, offset(view.layout, coordinates));
}

void Writer::address_functions(const std::string& name, const View& view, const Names& coordinates,
                               bool is_written) {
  function(formatted("{}{}* {}()", is_written ? "" : "const ", stored_type(view.dtype), name),
           {formatted("return {};", pointer(view, is_written))});
  function(formatted("Index {}_offset({})", name, parameters(coordinates)),
           {formatted("return {};", offset(view.layout, coordinates))});
}

std::string Writer::inlined_function(const View& view, int lanes) {
  const auto [entry, is_new] =
      inlined_.try_emplace({view.inlined.get(), lanes}, formatted("inlined{}", inlined_.size()));
  if (is_new)
    function(formatted("Vec<{}, {}> {}(Index i)", stored_type(view.dtype), lanes, entry->second),
             view.inlined->render(*this, lanes));
  return entry->second;
}

std::string Writer::load_vector(const View& view, const Names& coordinates, int lanes) {
  if (!view.inlined) return formatted("load<{}>({})", lanes, address(view, coordinates, false));
  const std::string name = inlined_function(view, lanes), within = offset(view.layout, coordinates);
  return formatted("{}(Index({}) + {})", name, within, size(view.layout.offset));
}

std::string Writer::load(const View& view, const Names& coordinates, int lanes, int axis) {
  if (axis < 0) axis = view.layout.rank() - 1;
  const auto element = [&](const Names& at) {
    if (!view.is_iota()) return load_vector(view, at, 1) + ".lane[0]";
    return formatted("i64{{{}}} + Offset({})", offset(view.layout, at), size(view.layout.offset));
  };
  const auto moves_whole = [&](const Layout& layout) {
    return !view.is_iota() && is_vector(layout, axis, lanes) &&
           (!view.inlined || divisible(view.inlined->unit, lanes));
  };
  if (moves_whole(view.layout)) return load_vector(view, coordinates, lanes);
  if (const auto pairs = unswapped(view.layout, axis); pairs && lanes > 1 && moves_whole(*pairs))
    return formatted("swap_pairs({})", load_vector(view.with(*pairs), coordinates, lanes));
  if (const auto pairs = whole_pairs(view.layout, axis);
      pairs && lanes > 1 && !view.inlined && moves_whole(*pairs))
    return formatted("one_of_pairs<{}>({})", view.layout.offset - pairs->offset,
                     load_vector(view.with(*pairs), coordinates, lanes));
  if (lanes == 1 || is_repeated(view.layout, axis, lanes))
    return formatted("splat<{}>({})", lanes, element(coordinates));
  Names stepped = coordinates;
  stepped[axis] = formatted("({} + j)", coordinates[axis]);
  return formatted("each_lane<{}>([&](Index j) {{ return {}; }})", lanes, element(stepped));
}

Rendered Writer::finish() const {
  const auto [blocks, threads, shared_bytes, cluster, resident] = problem_.resources(candidate_);
  if (blocks.max() > kMostBlocks) {
    fail(ErrorKind::Compile,
         "a kernel would need up to {} blocks, and a GPU launches {}; narrow the dynamic ranges",
         blocks.max(), kMostBlocks);
  }
  const Footprint& footprint = problem_.footprint;
  std::set<int> reads = footprint.buffers(false);
  if (prefetched_) reads.insert(*prefetched_);
  const std::set<int> writes = footprint.buffers(true);
  plan::Launch launch{.grid = {blocks, 1, 1},
                      .reads = {reads.begin(), reads.end()},
                      .writes = {writes.begin(), writes.end()}};
  Names fields{formatted("using Index = u{0};\n  using Offset = i{0};", wide_ ? 64 : 32)};
  for (const Field& field : fields_) {
    fields.push_back(formatted("{} {};", field.type, field.name));
    launch.arguments.push_back(field.argument);
    if (field.type == "Index" && wide_) std::get<plan::Integer>(launch.arguments.back()).bytes = 8;
  }
  const std::string structs = formatted(
      "struct Config {{\n  static constexpr int threads = {}, shared_bytes = {};\n{}}};\n\n"
      "struct Problem {{\n{}\n{}}};\n",
      threads, shared_bytes, indented(config_), indented(fields), indented(members_));
  plan::Kernel kernel{
      .name = formatted("ingot_{}{}{}", problem_.name, candidate_.name.empty() ? "" : "_", candidate_.name),
      .threads = threads,
      .shared_bytes = shared_bytes,
      .cluster = cluster,
      .config = settings_,
      .skips_l1 =
          problem_.family.skips_l1 || contains(transformed(fields_, std::mem_fn(&Field::type)), "TensorMap"),
      .includes = {std::string(problem_.family.header)},
      .has_users_code = footprint.has_users_code};
  kernel.config.push_back({"Index", wide_ ? "u64" : "u32"});
  kernel.source = formatted(
      "#include \"{}\"\n\nusing namespace ingot;\n\n{}\n"
      "INGOT_KERNEL(Config::threads, {}) {}(INGOT_PARAMS Problem problem) {{ {}<Config>(problem); }}\n",
      problem_.family.header, structs, resident, kernel.name, problem_.family.body);
  return {std::move(kernel), std::move(launch), structs};
}

}  // namespace ingot::codegen
