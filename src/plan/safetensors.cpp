#include "plan/safetensors.h"

#include <algorithm>
#include <cstring>

#include "base/format.h"
#include "base/json.h"
#include "base/lists.h"
#include "base/types.h"

namespace ingot::plan {
namespace {

constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // the format's own limit

HostTensor read_tensor(const std::string& name, const Json& entry, const FileBytes& file,
                       std::string_view data) {
  const auto type = entry.at("dtype").get<std::string>();
  const auto* known = std::ranges::find(kTypeTraits, type, &TypeTraits::stored_name);
  if (known == kTypeTraits.end() || type.empty())
    fail(ErrorKind::File, "tensor '{}' has the unsupported type {}", name, type);
  HostTensor tensor{known->type,
                    transformed(entry.at("shape").get_ref<const Json::array_t&>(), integer_of<int64_t>)};
  const std::optional<int64_t> bytes = checked_bytes_for(tensor.dtype, tensor.shape);
  if (!bytes) fail(ErrorKind::File, "tensor '{}' has the impossible shape {}", name, tensor.shape);
  const Json& offsets = entry.at("data_offsets");
  const auto begin = integer_of<uint64_t>(offsets.at(0)), end = integer_of<uint64_t>(offsets.at(1));
  if (begin > end || end - begin != static_cast<uint64_t>(*bytes)) {
    fail(ErrorKind::File, "the offsets of tensor '{}' disagree with its shape {}", name, tensor.shape);
  }
  if (end > data.size()) fail(ErrorKind::File, "it is cut short within tensor '{}'; copy it again", name);
  tensor.data = {file.data, const_cast<char*>(data.data() + begin)};
  return tensor;
}

uint64_t header_bytes_of(const FileBytes& file) {
  uint64_t bytes = 0;
  std::memcpy(&bytes, file.bytes.data(), sizeof(bytes));
  return bytes;
}

Safetensors parse(const FileBytes& file) {
  if (file.bytes.size() <= sizeof(uint64_t)) fail(ErrorKind::File, "it has only {} bytes", file.bytes.size());
  const uint64_t header_bytes = header_bytes_of(file);
  const std::string_view rest = file.bytes.substr(sizeof(header_bytes));
  if (!is_safetensors(file)) {
    fail(ErrorKind::File, "it is not in the safetensors format, which .ingot files have too");
  }
  if (header_bytes > rest.size()) fail(ErrorKind::File, "it is cut short within its header; copy it again");

  Safetensors contents;
  const Json header = Json::parse(rest.substr(0, header_bytes));
  for (const auto& [name, entry] : header.get_ref<const Json::object_t&>()) {
    if (name == "__metadata__") {
      if (!entry.is_null()) entry.get_to(contents.metadata);
    } else {
      contents.tensors[name] = read_tensor(name, entry, file, rest.substr(header_bytes));
    }
  }
  return contents;
}

}  // namespace

bool is_safetensors(const FileBytes& file) {
  return file.bytes.size() > sizeof(uint64_t) && header_bytes_of(file) <= kMaxHeaderBytes &&
         file.bytes[sizeof(uint64_t)] == '{';
}

Safetensors read_safetensors(const FileBytes& file) {
  const std::string& path = file.path;
  try {
    return parse(file);
  } catch (const Error& error) {
    fail(ErrorKind::File, "cannot read '{}': {}", path, error.what());
  } catch (const Json::exception& error) {
    fail(ErrorKind::File, "cannot read '{}': its header is damaged (JSON error {}); copy it again", path,
         error.id);
  }
}

void write_safetensors(const std::string& path, const Safetensors& contents) {
  Json header{{"__metadata__", contents.metadata}};
  std::vector<std::string_view> parts(2);
  int64_t offset = 0;
  // The format allows no gaps, so wide types go first: that aligns every tensor to its element.
  for (const int width : {8, 4, 2, 1}) {
    for (const auto& [name, tensor] : contents.tensors) {
      if (bytes_for(tensor.dtype, 1) != width) continue;
      header[name] = {{"dtype", traits_of(tensor.dtype).stored_name},
                      {"shape", tensor.shape},
                      {"data_offsets", {offset, offset + tensor.bytes()}}};
      offset += tensor.bytes();
      parts.push_back(bytes_of(tensor));
    }
  }
  std::string text = dump(header);
  text.resize((sizeof(uint64_t) + text.size() + 63) / 64 * 64 - sizeof(uint64_t), ' ');
  const uint64_t header_bytes = text.size();
  if (header_bytes > kMaxHeaderBytes) {
    fail(ErrorKind::File, "cannot write '{}': its header would have {} bytes, and the format allows {}", path,
         header_bytes, kMaxHeaderBytes);
  }
  parts[0] = {reinterpret_cast<const char*>(&header_bytes), sizeof(header_bytes)};
  parts[1] = text;
  replace_file(path, parts);
}

}  // namespace ingot::plan
