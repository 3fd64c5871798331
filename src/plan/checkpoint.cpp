#include "plan/checkpoint.h"

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <filesystem>

#include "base/format.h"
#include "base/json.h"
#include "plan/safetensors.h"

namespace ingot::plan {
namespace {

namespace fs = std::filesystem;

struct Checkpoint {
  std::string index;  // empty if it has none
  // By file: the tensors that the index expects there. Without an index, a file gives all that it has.
  std::map<std::string, std::vector<std::string>> shards;
};

Checkpoint checkpoint_of_index(const fs::path& index) {
  Checkpoint checkpoint{index};
  try {
    const Json json = Json::parse(read_bytes(index).bytes);
    for (const auto& [name, shard] : json.at("weight_map").get<std::map<std::string, std::string>>())
      checkpoint.shards[index.parent_path() / shard].push_back(name);
  } catch (const Json::parse_error& error) {
    fail(ErrorKind::File, "cannot read '{}': it is not valid JSON, at byte {}; mend it or copy it again",
         checkpoint.index, error.byte);
  } catch (const Json::exception&) {
    fail(ErrorKind::File,
         "cannot read '{}' as a checkpoint's index, which is JSON with a \"weight_map\"; give the index, its "
         "folder or a .safetensors file",
         checkpoint.index);
  }
  return checkpoint;
}

// Without an index, only names such as model-00001-of-00003.safetensors show that a download is incomplete.
void check_numbering(const std::string& folder, const std::vector<std::string>& files) {
  for (const std::string& file : files) {
    const size_t of = file.rfind("-of-"), name = file.rfind('/') + 1;
    int count = 0;
    if (of == std::string::npos || of < name || std::sscanf(&file[of], "-of-%9d", &count) != 1) continue;
    const auto is_sibling = [&](const std::string& other) { return other.ends_with(file.substr(of)); };
    if (const auto found = std::ranges::count_if(files, is_sibling); found < count) {
      fail(ErrorKind::File, "'{}' has only {} of the {} shards of '{}'; copy the rest", folder, found, count,
           file.substr(name));
    }
  }
}

Checkpoint checkpoint_in_folder(const std::string& folder) {
  std::vector<std::string> indices, files;
  std::error_code error;
  for (const fs::path& path : fs::directory_iterator(folder, error)) {
    const std::string name = path.filename();
    if (name.starts_with('.')) continue;  // such as the "._" files that macOS leaves
    if (has_suffix(name, ".safetensors")) files.push_back(path);
    if (name.find(".safetensors.index") != std::string::npos && has_suffix(name, ".json"))
      indices.push_back(path);
  }
  if (error) fail(ErrorKind::File, "cannot read '{}': {}", folder, error.message());
  if (indices.size() > 1) {
    std::ranges::sort(indices);
    fail(ErrorKind::File, "'{}' holds several checkpoints; give one of {}", folder, join(indices, ", "));
  }
  if (!indices.empty()) return checkpoint_of_index(indices.front());
  if (files.empty())
    fail(ErrorKind::File, "'{}' holds no .safetensors file; give the folder that has the weights", folder);
  check_numbering(folder, files);
  Checkpoint checkpoint;
  for (const std::string& file : files) checkpoint.shards.try_emplace(file);
  return checkpoint;
}

Checkpoint find_checkpoint(const std::string& path) {
  std::error_code ignored;  // reading reports it
  if (fs::is_directory(path, ignored)) return checkpoint_in_folder(path);
  return has_suffix(path, ".json") ? checkpoint_of_index(path) : Checkpoint{"", {{path, {}}}};
}

// A tensor of its own is aligned, and does not keep its whole file in memory.
HostTensor detached(const HostTensor& tensor) {
  HostTensor copy = HostTensor::allocate(tensor.dtype, tensor.shape);
  std::memcpy(copy.data.get(), tensor.data.get(), tensor.bytes());
  return copy;
}

Weights tensors_in(const std::string& path) {
  const FileBytes file = read_bytes(path);
  if (file.bytes.starts_with("PK\3\4") && !is_safetensors(file)) {
    fail(ErrorKind::File,
         "cannot read '{}': it is a zip archive, as from torch.save, and not in the safetensors format; load "
         "it "
         "and save its tensors with safetensors' save_file",
         path);
  }
  return read_safetensors(file).tensors;
}

void read_checkpoint(const std::string& path, Weights& weights) {
  Checkpoint checkpoint = find_checkpoint(path);
  std::map<std::string, std::string> found_in;
  for (auto& [file, names] : checkpoint.shards) {
    const auto tensors = tensors_in(file);
    if (checkpoint.index.empty()) {
      for (const auto& [name, tensor] : tensors) names.push_back(name);
    }
    for (const std::string& name : names) {
      if (!tensors.contains(name)) {
        fail(ErrorKind::File, "'{}' lacks the tensor '{}' that '{}' puts there; copy the checkpoint again",
             file, name, checkpoint.index);
      }
      if (const auto [first, is_new] = found_in.try_emplace(name, file); !is_new) {
        fail(ErrorKind::File, "both '{}' and '{}' hold '{}'; give the file that you mean, not their folder",
             first->second, file, name);
      }
      weights[name] = detached(tensors.at(name));
    }
  }
}

}  // namespace

Weights read_checkpoints(const std::vector<std::string>& paths) {
  Weights weights;
  for (const std::string& path : paths) read_checkpoint(path, weights);
  return weights;
}

std::vector<std::string> checkpoint_files(const std::string& path) {
  const Checkpoint checkpoint = find_checkpoint(path);
  std::vector<std::string> files;
  if (!checkpoint.index.empty()) files.push_back(checkpoint.index);
  for (const auto& [file, names] : checkpoint.shards) files.push_back(file);
  return files;
}

}  // namespace ingot::plan
