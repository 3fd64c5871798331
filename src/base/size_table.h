// Many sizes in a flat form, for evaluating them at one set of symbols after another. Equal sizes, and equal
// parts of sizes, share a slot, and each slot is computed at most once for a set.
#pragma once

#include <unordered_map>

#include "ingot/size.h"

namespace ingot {

// A size taken apart, for those who compute it by other means than Size::evaluate.
struct SizeParts {
  enum class Kind { Sum, Product, Quotient, Min, Max } kind;
  Size a, b;
};

// Empty for a constant or a symbol.
std::optional<SizeParts> parts_of(const Size& size);
// The value of a size whose parts have these. It fails as Size::evaluate does.
int64_t combine(SizeParts::Kind kind, int64_t a, int64_t b);

class SizeTable {
 public:
  using Slot = uint32_t;

  Slot add(const Size& size);

 private:
  friend class SizeValues;
  struct Entry {
    Size size;
    std::optional<SizeParts::Kind> kind;  // empty for a constant or a symbol
    Slot a = 0, b = 0;
  };

  std::vector<Entry> entries_;
  std::unordered_map<std::string, Slot> slots_;  // by text
};

// The values of a table's sizes. They are computed when asked for, so one that divides by zero fails only
// then. The table must outlive it, and not grow.
class SizeValues {
 public:
  explicit SizeValues(const SizeTable& table) : table_(&table), known_(table.entries_.size()) {}

  const SymbolValues& symbols() const { return symbols_; }
  void set_symbols(const SymbolValues& symbols);
  int64_t operator[](SizeTable::Slot slot) {
    return known_[slot].round == round_ ? known_[slot].value : compute(slot);
  }

 private:
  struct Known {
    int64_t value = 0;
    uint64_t round = 0;
  };

  int64_t compute(SizeTable::Slot slot);

  const SizeTable* table_;
  SymbolValues symbols_;
  std::vector<Known> known_;
  uint64_t round_ = 1;
};

}  // namespace ingot
