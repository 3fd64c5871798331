// Pointwise formulas, written as arithmetic, with PyTorch's type promotion. One formula becomes one node:
//
//   Value silu = build(x * call(Fn::Sigmoid, {x}));
#pragma once

#include "ir/scope.h"

namespace ingot::ir {

// A tensor, a number, or a function of terms.
class Term {
 public:
  // NOLINTBEGIN(google-explicit-constructor)
  Term(const Value& x);
  Term(const Size& integer);
  Term(int integer) : Term(Size(integer)) {}
  Term(double number);
  // NOLINTEND(google-explicit-constructor)
  static Term boolean(bool value);

  DType dtype() const;

 private:
  friend struct TermAlgebra;
  struct Data;
  explicit Term(Data data);
  std::shared_ptr<const Data> data_;
};

// Promotes the arguments to one type first; a float, for the functions that need one.
Term call(Fn fn, const std::vector<Term>& arguments);
Term as_type(const Term& x, DType dtype);
Term to_float(const Term& x);  // F32 unless it is a float already

Value build(const Term& term);
Value build(const Term& term,
            DType dtype);  // stored in this type, with a Cast only where storing cannot convert

inline Term operator-(const Term& x) { return call(Fn::Neg, {x}); }
inline Term operator+(const Term& a, const Term& b) { return call(Fn::Add, {a, b}); }
inline Term operator-(const Term& a, const Term& b) { return call(Fn::Sub, {a, b}); }
inline Term operator*(const Term& a, const Term& b) { return call(Fn::Mul, {a, b}); }
Term operator/(const Term& a, const Term& b);  // always gives a float

inline Term minimum(const Term& a, const Term& b) { return call(Fn::Min, {a, b}); }
inline Term maximum(const Term& a, const Term& b) { return call(Fn::Max, {a, b}); }
inline Term is_equal(const Term& a, const Term& b) { return call(Fn::Equal, {a, b}); }
inline Term is_unequal(const Term& a, const Term& b) { return call(Fn::NotEqual, {a, b}); }
inline Term is_less(const Term& a, const Term& b) { return call(Fn::Less, {a, b}); }
inline Term is_at_most(const Term& a, const Term& b) { return call(Fn::LessEqual, {a, b}); }
Term where(const Term& condition, const Term& then, const Term& otherwise);

}  // namespace ingot::ir
