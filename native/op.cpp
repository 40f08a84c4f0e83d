#include "op.h"

#include <map>

#include "forward_pass.h"

namespace headway {
namespace {

// A function, so that the map exists before any file's registration runs.
std::map<std::string, OpFactory>& factories() {
  static std::map<std::string, OpFactory> by_name;
  return by_name;
}

}  // namespace

void RowOp::run(ForwardPass& pass) const {
  pass.reserve_thread_scratch(sizeof(float) * scratch_floats_);
  pass.queue_rows([this, &pass](int row, int thread) {
    run_row(pass, row, pass.thread_scratch<float>(thread));
  });
}

void register_op(const std::string& name, OpFactory factory) { factories()[name] = factory; }

std::unique_ptr<Op> make_op(const std::string& name, Fields& fields, Model& model) {
  const auto found = factories().find(name);
  require(found != factories().end(), "the op is not implemented");
  return found->second(fields, model);
}

}  // namespace headway
