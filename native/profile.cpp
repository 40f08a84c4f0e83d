#include "profile.h"

namespace headway {
namespace {

std::string name_of(const char* stage, const Matrix* matrix) {
  std::string name = stage;
  if (matrix) {
    name.append(" ").append(std::to_string(matrix->inputs));
    name.append("x").append(std::to_string(matrix->outputs * (1 + matrix->gated)));
  }
  return name;
}

}  // namespace

void Profile::add(const char* stage, const Matrix* matrix) {
  const Clock::time_point now = Clock::now();
  const double seconds = std::chrono::duration<double>(now - stage_start_).count();
  if (timing_) totals_[name_of(stage, matrix)] += seconds;
  if (tracing_) records_.push_back({stage, matrix, seconds, pool_.traced().jobs.size()});
  stage_start_ = now;
}

std::map<std::string, double> Profile::take_totals(bool enabled) {
  timing_ = enabled;
  return std::exchange(totals_, {});
}

std::vector<Profile::Stage> Profile::take_trace(int threads) {
  const auto& [jobs, task_seconds] = pool_.traced();
  std::vector<Stage> stages;
  size_t job = 0;
  for (const Record& record : records_) {
    Stage stage{name_of(record.stage, record.matrix), record.seconds, {}};
    for (; job < record.end_job; ++job) {
      const auto [first, end] = jobs[job].tasks;
      stage.serial_seconds -= jobs[job].seconds;
      stage.jobs.emplace_back(task_seconds.begin() + first, task_seconds.begin() + end);
    }
    stages.push_back(std::move(stage));
  }
  records_.clear();
  pool_.trace(threads);
  tracing_ = threads != 0;
  return stages;
}

}  // namespace headway
