#pragma once

#include <map>
#include <string>

#include "matrix.h"
#include "thread_pool.h"

namespace headway {

// Times the stages of steps and, while the pool is tracing, gives each job to its stage.
class Profile {
 public:
  struct Stage {
    std::string name;
    double serial_seconds;
    std::vector<std::vector<float>> jobs;  // The seconds of each task.
  };

  explicit Profile(ThreadPool& pool) : pool_(pool) {}

  void start_step() { stage_start_ = Clock::now(); }
  // Charges a stage with the time since the last one ended.
  void record(const char* stage, const Matrix* matrix = nullptr) {
    if (timing_ || tracing_) add(stage, matrix);
  }

  // Seconds spent in each stage since the last call, which also switches the timing on or off.
  std::map<std::string, double> take_totals(bool enabled);
  // Every stage since the last call, in order. Later steps are traced for `threads`, unless zero.
  std::vector<Stage> take_trace(int threads);

 private:
  using Clock = std::chrono::steady_clock;

  // Plain data, since making a name would take as long as some stages do.
  struct Record {
    const char* stage;
    const Matrix* matrix;
    double seconds;
    size_t end_job;
  };

  void add(const char* stage, const Matrix* matrix);

  ThreadPool& pool_;
  bool timing_ = false, tracing_ = false;
  Clock::time_point stage_start_;
  std::map<std::string, double> totals_;
  std::vector<Record> records_;
};

}  // namespace headway
