#include "model_bindings.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "model.h"

namespace nb = nanobind;

namespace headway {
namespace {

template <class T, class... Shape>
using Array = nb::ndarray<const T, nb::c_contig, nb::device::cpu, Shape...>;
using ByteRows = Array<uint8_t, nb::ndim<2>>;
// Each word is given as four bytes, since a file need not align it.
using WordBytes = nb::ndarray<const uint8_t, nb::shape<-1, -1, 4>, nb::device::cpu>;

template <class Values>
auto span_of(const Values& values) {
  return std::span(values.data(), values.size());
}

int count_of(const ByteRows& rows) {
  require(rows.shape(0) < 1 << 30, "there are too many rows");
  return static_cast<int>(rows.shape(0));
}

void pack(Weights& weights, int matrix, int first, bool up_half, const ByteRows& rows,
          Format format) {
  const nb::gil_scoped_release release;
  weights.pack({matrix, first, up_half}, span_of(rows), count_of(rows), format);
}

void pack_gguf(Weights& weights, int matrix, int first, bool up_half, const ByteRows& rows,
               const std::string& type) {
  const nb::gil_scoped_release release;
  weights.pack_gguf({matrix, first, up_half}, span_of(rows), count_of(rows), type);
}

void pack_grouped(Weights& weights, int matrix, int first, bool up_half, const WordBytes& bytes,
                  bool along_outputs, std::vector<int> places, int group_size,
                  const Array<uint32_t>& scales, const Array<uint8_t>& zero_points) {
  require(bytes.stride(2) == 1, "a word's bytes must lie together");
  const Words words{bytes.data(), static_cast<int64_t>(bytes.shape(0)),
                    static_cast<int64_t>(bytes.shape(1)), bytes.stride(0), bytes.stride(1)};
  const nb::gil_scoped_release release;
  weights.pack_grouped(
      {matrix, first, up_half},
      {words, along_outputs, std::move(places), group_size, span_of(scales), span_of(zero_points)});
}

template <class Byte>
void place(Weights& weights, int matrix,
           nb::ndarray<Byte, nb::ndim<1>, nb::c_contig, nb::device::cpu> memory) {
  auto* data = reinterpret_cast<std::byte*>(const_cast<uint8_t*>(memory.data()));
  const auto owner = std::make_shared<decltype(memory)>(memory);
  weights.place(matrix, {data, memory.size()}, !std::is_const_v<Byte>, owner);
}

void make_model(Model* model, const std::string& instruction_set, int threads) {
  new (model) Model(instruction_set, anywhere(threads));
}

std::vector<std::string> gguf_type_names() {
  std::vector<std::string> names;
  for (const GgufType& type : gguf_types()) names.push_back(type.name);
  return names;
}

}  // namespace

void bind_model(nb::module_& m) {
  nb::enum_<Format>(m, "Format")
      .value("f32", Format::f32)
      .value("f16", Format::f16)
      .value("bf16", Format::bf16)
      .value("int8", Format::int8)
      .value("int4", Format::int4);

  nb::enum_<Scaling>(m, "Scaling")
      .value("scale", Scaling::scale)
      .value("zero_point", Scaling::zero_point)
      .value("e8m0", Scaling::e8m0)
      .value("e4m3", Scaling::e4m3);

  m.def("gguf_types", gguf_type_names);

  nb::class_<Weights>(m, "Weights")
      .def("add_matrix", &Weights::add_matrix)
      .def("add_gguf_matrix", &Weights::add_gguf_matrix)
      .def("add_grouped_matrix", &Weights::add_grouped_matrix)
      .def("stack", &Weights::stack)
      .def("matrix_bytes", &Weights::matrix_bytes)
      .def("bytes", &Weights::bytes)
      .def("pack_into", place<uint8_t>, nb::arg(), nb::arg().noconvert())
      .def("read_from", place<const uint8_t>, nb::arg(), nb::arg().noconvert())
      .def("detach", &Weights::detach)
      .def("touch", &Weights::touch, nb::call_guard<nb::gil_scoped_release>())
      .def("pack", pack)
      .def("pack_gguf", pack_gguf)
      .def("pack_grouped", pack_grouped)
      .def("unpack", &Weights::unpack);

  nb::class_<Place>(m, "Place").def(nb::init<std::vector<int>, int, float, bool>());

  nb::class_<ThreadPool>(m, "ThreadPool").def(nb::init<const std::vector<Place>&>());

  nb::class_<Model>(m, "Model")
      .def(nb::init<const std::string&, std::shared_ptr<ThreadPool>>())
      .def(nb::init<const std::string&, const std::vector<Place>&>())
      .def("__init__", make_model)
      .def("beside", &Model::beside)
      .def_prop_ro("weights", &Model::weights)
      .def("add_kv_group", &Model::add_kv_group)
      .def("add_op", &Model::add_op);
}

}  // namespace headway
