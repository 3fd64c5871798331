#include "gpu/binder.h"

#include <algorithm>
#include <cstring>
#include <limits>

#include "base/format.h"
#include "base/lists.h"
#include "base/overloaded.h"

namespace ingot::gpu {
namespace {

template <class T>
void put(std::vector<std::byte>& bytes, size_t position, const T& value) {
  std::memcpy(bytes.data() + position, &value, sizeof(T));
}

void put_integer(std::vector<std::byte>& bytes, const LaunchForm::IntegerField& field, int64_t value) {
  if (field.bytes == 8) return put(bytes, field.position, value);
  if (value < std::numeric_limits<int32_t>::min() || value > std::numeric_limits<uint32_t>::max())
    fail(ErrorKind::Internal, "it takes {} in 32 bits", value);
  put(bytes, field.position, static_cast<uint32_t>(value));
}

template <class Work>
void blaming(const plan::Launch& launch, const Work& work) {
  try {
    work();
  } catch (const Error& error) {
    fail(error.kind(), "'{}': {}", launch.summary, error.what());
  }
}

}  // namespace

LaunchForm::LaunchForm(const plan::Launch& source, Function loaded, SizeTable& table)
    : launch(&source), function(std::move(loaded)) {
  for (size_t axis = 0; axis < grid.size(); ++axis) grid[axis] = table.add(source.grid[axis]);
  // As the members of one C struct.
  size_t most_aligned = 1;
  const auto place = [&](size_t bytes, size_t alignment) {
    most_aligned = std::max(most_aligned, alignment);
    const size_t position = (arguments.size() + alignment - 1) / alignment * alignment;
    arguments.resize(position + bytes);
    return position;
  };
  const auto slots_of = [&](const Shape& shape) {
    return transformed(shape, [&](const Size& size) { return table.add(size); });
  };
  const Overloaded add{
      [&](const plan::Pointer& pointer) {
        pointers.push_back({place(8, 8), pointer.buffer, table.add(pointer.offset)});
      },
      [&](const plan::ErrorWord&) { error_words.push_back(place(8, 8)); },
      [&](const plan::Integer& integer) {
        const IntegerField field{place(integer.bytes, integer.bytes), table.add(integer.value),
                                 integer.bytes};
        integer.value.is_constant() ? put_integer(arguments, field, integer.value.constant())
                                    : integers.push_back(field);
      },
      [&](const plan::TensorMap& map) {
        maps.push_back({{place(sizeof(EncodedMap), 64), map.base.buffer, table.add(map.base.offset)},
                        fixed_part_of(map),
                        slots_of(map.sizes),
                        slots_of(map.strides)});
      }};
  blaming(source, [&] {
    for (const plan::Argument& argument : source.arguments) std::visit(add, argument);
  });
  if (arguments.empty()) place(1, 1);  // the size of an empty struct
  place(0, most_aligned);
}

bool Binder::has_blocks(const LaunchForm& form) {
  return std::ranges::all_of(form.grid, [&](SizeTable::Slot blocks) { return sizes[blocks] > 0; });
}

const EncodedMap& Binder::encode(const TensorMapShape& shape) {
  constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;
  encoded_.resize(most_maps_);
  uint64_t hash = shape.base + shape.box[0] + (uint64_t{shape.box[1]} << 48);
  for (const uint64_t size : shape.sizes) hash = (hash ^ size) * kGoldenRatio;
  auto& [known, encoded] = encoded_[(hash >> 32) * most_maps_ >> 32];
  if (known != shape) {
    check_limits(shape);
    encoded = device_.encode(shape);
    known = shape;
  }
  return encoded;
}

void Binder::bind(const LaunchForm& form, const Bindings& bindings, BoundLaunch& bound,
                  std::vector<Reference>* references) {
  bound.function = form.function;
  bound.arguments = form.arguments;
  blaming(*form.launch, [&] {
    for (size_t axis = 0; axis < form.grid.size(); ++axis) {
      const int64_t blocks = sizes[form.grid[axis]];
      const int64_t limit = axis == 0 ? std::numeric_limits<int32_t>::max() : 65535;
      if (blocks < 1 || blocks > limit)
        fail(ErrorKind::Internal, "it has {} blocks along {}, outside 1 to {}", blocks, "xyz"[axis], limit);
      bound.grid[axis] = static_cast<uint32_t>(blocks);
    }
    for (const LaunchForm::IntegerField& field : form.integers)
      put_integer(bound.arguments, field, sizes[field.value]);
    for (const size_t position : form.error_words) put(bound.arguments, position, bindings.error_word);
    const auto locate = [&](const LaunchForm::PointerField& field) {
      const int64_t offset = sizes[field.offset];
      const Address address = bindings.buffers.at(field.buffer) + offset;
      if (references != nullptr) references->push_back({field.position, field.buffer, offset, address});
      return address;
    };
    for (const LaunchForm::PointerField& field : form.pointers)
      put(bound.arguments, field.position, locate(field));
    for (const LaunchForm::MapField& field : form.maps) {
      TensorMapShape shape = field.shape;
      shape.base = locate(field.base);
      for (size_t i = 0; i < field.sizes.size(); ++i) shape.sizes[i] = sizes[field.sizes[i]];
      for (size_t i = 0; i < field.strides.size(); ++i) shape.strides[i] = sizes[field.strides[i]];
      put(bound.arguments, field.base.position, encode(shape));
      if (references != nullptr) references->back().map = shape;
    }
  });
}

bool Binder::rebind(const Bindings& bindings, std::vector<Reference>& references, BoundLaunch& bound) {
  bool has_moved = false;
  for (auto& [position, buffer, offset, address, map] : references) {
    const Address now = bindings.buffers[buffer] + offset;
    if (now == address) continue;
    if (map) map->base = now;
    map ? put(bound.arguments, position, encode(*map)) : put(bound.arguments, position, now);
    address = now;
    has_moved = true;
  }
  return has_moved;
}

BoundLaunch bind(Device& device, const plan::Launch& launch, Function function, const SymbolValues& symbols,
                 const Bindings& bindings) {
  SizeTable table;
  const LaunchForm form(launch, std::move(function), table);
  Binder binder(device, table, 1);
  binder.sizes.set_symbols(symbols);
  BoundLaunch bound;
  binder.bind(form, bindings, bound);
  return bound;
}

}  // namespace ingot::gpu
