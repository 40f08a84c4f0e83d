#include "profile.h"

namespace headway {

void Profile::add(std::string name, const Matrix* matrix) {
  const Clock::time_point now = Clock::now();
  const double seconds = std::chrono::duration<double>(now - stage_start_).count();
  if (matrix) {
    name.append(" ").append(std::to_string(matrix->inputs));
    name.append("x").append(std::to_string(matrix->outputs * (1 + matrix->gated)));
  }
  if (timing_) totals_[name] += seconds;
  if (tracing_) trace_.push_back({std::move(name), seconds, pool_.take_traced_jobs()});
  // A trace leaves out its own cost, which would count as work that one thread must do.
  stage_start_ = tracing_ ? Clock::now() : now;
}

std::map<std::string, double> Profile::take_totals(bool enabled) {
  timing_ = enabled;
  return std::exchange(totals_, {});
}

std::vector<Profile::Stage> Profile::take_trace(int threads) {
  pool_.trace(threads);
  tracing_ = threads != 0;
  return std::exchange(trace_, {});
}

}  // namespace headway
