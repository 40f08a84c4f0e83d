// Checks of the pool and of the cut of products that need to see threads and tasks.
#include <cstdio>
#include <random>

#include "product_plan.h"
#include "thread_pool.h"

using namespace headway;

namespace {

std::mt19937 generator(1);

int between(int least, int most) { return least + generator() % (most - least + 1); }

std::vector<Place> random_places(int threads) {
  std::vector<Place> places(threads);
  for (int thread = 1; thread < threads; ++thread) {
    places[thread].node = places[thread - 1].node + (between(0, 30) == 0);
    places[thread].speed = between(0, 2) ? 1 : 0.3f;
  }
  return places;
}

void each_task_runs_once() {
  for (int threads : {2, 3, 17, 128}) {
    ThreadPool pool(random_places(threads));
    for (int job = 0; job < 200; ++job) {
      std::vector<int> runs(between(0, 3 * threads));
      pool.for_each(static_cast<int>(runs.size()), [&](int task, int) { ++runs[task]; });
      for (int count : runs) require(count == 1, "a task did not run exactly once");
      if (job % 50 == 0) pool.rest();
    }
  }
}

void pages_are_first_written_by_their_owners() {
  ThreadPool pool(random_places(40));
  std::vector<Range> runs;
  pool.shares().divide_tasks(300, runs);
  std::vector<int> writers(300, -1);
  pool.for_each_in(runs, [&](int task, int, int thread) { writers[task] = thread; }, false);
  for (int thread = 0; thread < pool.size(); ++thread) {
    for (int task = runs[thread].first; task < runs[thread].end; ++task) {
      require(writers[task] == thread, "a task was stolen");
    }
  }
}

void a_slow_thread_starts_with_no_more_than_its_share() {
  std::vector<Place> places(14);
  for (int thread = 6; thread < 14; ++thread) places[thread].speed = 0.4f;
  std::vector<Range> runs;
  for (int tasks = 1; tasks < 300; ++tasks) {
    Shares(places).divide_tasks(tasks, runs);
    int fast = 0;
    for (int thread = 0; thread < 6; ++thread) fast = std::max(fast, runs[thread].size());
    for (int thread = 6; thread < 14; ++thread) {
      require(runs[thread].size() / 0.4 <= fast + 0.01, "a slow thread sets the pace");
    }
  }
}

void each_output_is_computed_once_on_the_node_that_holds_its_panel() {
  constexpr int kStrips = 4;
  for (int trial = 0; trial < 100; ++trial) {
    const Shares shares(random_places(between(1, 128)));
    std::vector<Matrix> matrices;
    std::vector<Product> products;
    for (int left = between(1, 4); left > 0; --left) {
      matrices.emplace_back(between(1, 2500), between(1, 2500), Format::int8, between(0, 1), 64);
    }
    std::vector<std::vector<int>> counts;
    for (const Matrix& matrix : matrices) {
      const int rows = between(1, trial % 2 ? 5 : 600);
      products.push_back({.matrix = &matrix, .rows = rows, .out = {}});
      counts.emplace_back(matrix.panels() * rows * kStrips);
    }
    ProductPlan plan;
    plan.cut(products, shares, kStrips);
    for (int thread = 0, node = 0; thread < shares.threads(); ++thread) {
      node += thread == shares.threads_of(node).end;
      for (int index = plan.runs()[thread].first; index < plan.runs()[thread].end; ++index) {
        auto [product, panel, rows, strips] = plan.task(index, thread);
        const Range held = shares.part_of(node, matrices[product].panels());
        require(panel >= held.first && panel < held.end, "a thread starts on another node's panel");
        require(rows.size() > 0 && rows.size() < 192, "a task's rows are not blocked");
        if (strips.size() == 0) strips = {0, kStrips};
        for (int row = rows.first; row < rows.end; ++row) {
          for (int strip = strips.first; strip < strips.end; ++strip) {
            ++counts[product][(panel * products[product].rows + row) * kStrips + strip];
          }
        }
      }
    }
    for (const std::vector<int>& each : counts) {
      for (int count : each) require(count == 1, "an output was not computed exactly once");
    }
  }
}

// To its siblings, a thread that sleeps looks like one that has lost its core.
bool sleeps_until_moved_to(int cpu) {
  for (int nap = 0; nap < 100 && system::allowed_cpus() != std::vector{cpu}; ++nap) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return system::allowed_cpus() == std::vector{cpu};
}

// A waiter that has itself been kept from its core gives up and sleeps, so this tries again.
void stop_until_moved(ThreadPool& pool, int stopped, int cpu) {
  const std::vector<Range> runs = {{0, 1}, {1, 2}};
  bool moved = false;
  for (int attempt = 0; attempt < 300 && !moved; ++attempt) {
    const auto stop = [&](int, int, int thread) {
      if (thread == stopped) moved = sleeps_until_moved_to(cpu);
    };
    pool.for_each_in(runs, stop, false);
  }
  require(moved, "a thread that had stopped was not given its sibling's core");
}

void a_thread_that_stops_gets_its_siblings_core() {
  const std::vector<int> cpus = system::allowed_cpus();
  if (cpus.size() < 2 || system::cpu_time(pthread_self()).count() == 0) return;
  const Place first{{cpus[0]}, 0, 1, true}, second{{cpus[1]}, 0, 1, true};
  {
    // The caller trades cores only with an equal, so here it stays where it is.
    ThreadPool pool({first, {second.cpus, 0, 0.5f, true}});
    const ThreadPool::Visit visit(pool);
    stop_until_moved(pool, 1, cpus[0]);
    stop_until_moved(pool, 1, cpus[1]);
  }
  require(system::allowed_cpus() == cpus, "the caller did not get its affinity back");
  ThreadPool pool({first, second});
  const ThreadPool::Visit visit(pool);
  stop_until_moved(pool, 0, cpus[1]);
}

}  // namespace

int main() {
  each_task_runs_once();
  pages_are_first_written_by_their_owners();
  a_slow_thread_starts_with_no_more_than_its_share();
  each_output_is_computed_once_on_the_node_that_holds_its_panel();
  a_thread_that_stops_gets_its_siblings_core();
  std::puts("passed");
}
