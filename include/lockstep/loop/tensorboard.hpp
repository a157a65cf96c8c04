// Metrics as TensorBoard's event files.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "lockstep/extend/loss.hpp"
#include "lockstep/support/file.hpp"

namespace lockstep { inline namespace LOCKSTEP_ABI {

class World;

/// Rank 0 writes a new event file into `folder`, which TensorBoard shows as one run. It never communicates, but it does
/// read values from a GPU.
class TensorBoardLog {
 public:
  /// `steps` is where this run starts or resumes. TensorBoard hides what the folder's older files have beyond it.
  TensorBoardLog(const World& world, const std::string& folder, std::int64_t steps = 0);

  /// Writes the scalars `loss`, `grad_norm` and `metrics/NAME`, and `more` under their own names.
  void write(std::int64_t steps, const StepResult& result, const std::map<std::string, double>& more = {});

 private:
  std::optional<detail::File> file_;
};

}}  // namespace lockstep::LOCKSTEP_ABI
