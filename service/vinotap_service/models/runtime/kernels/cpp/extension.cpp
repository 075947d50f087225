// The OpenVINO operation that runs a program. Its inputs are rows, then any paging tensors, and last the program.
#include <openvino/core/extension.hpp>
#include <openvino/core/op_extension.hpp>
#include <openvino/op/op.hpp>

#include "program.h"

namespace {

class NativeProgram : public ov::op::Op {
public:
    OPENVINO_OP("NativeProgram", "vinotap");

    bool visit_attributes(ov::AttributeVisitor& visitor) override {
        visitor.on_attribute("input_widths", input_widths_);
        visitor.on_attribute("output_widths", output_widths_);
        return true;
    }

    // Each output has the shape of the first input, but for its last axis.
    void validate_and_infer_types() override {
        ov::PartialShape shape = get_input_partial_shape(0);
        set_output_size(output_widths_.size());
        for (size_t index = 0; index < output_widths_.size(); ++index) {
            if (shape.rank().is_static()) shape[shape.size() - 1] = output_widths_[index];
            set_output_type(index, ov::element::f32, shape);
        }
    }

    std::shared_ptr<ov::Node> clone_with_new_inputs(const ov::OutputVector& inputs) const override {
        const auto clone = std::make_shared<NativeProgram>();
        clone->input_widths_ = input_widths_;
        clone->output_widths_ = output_widths_;
        clone->set_arguments(inputs);
        clone->constructor_validate_and_infer_types();
        return clone;
    }

    bool has_evaluate() const override { return true; }

    bool evaluate(ov::TensorVector& outputs, const ov::TensorVector& inputs) const override {
        const size_t rows = inputs[0].get_size() / input_widths_[0];
        for (size_t index = 0; index < input_widths_.size(); ++index) {
            const bool fits = inputs[index].get_size() == rows * input_widths_[index];
            OPENVINO_ASSERT(fits && inputs[index].get_element_type() == ov::element::f32,
                            "An input is not rows of floats");
        }
        std::vector<void*> tensors;
        for (size_t index = 0; index + 1 < inputs.size(); ++index)
            tensors.push_back(const_cast<void*>(inputs[index].data()));
        for (ov::Tensor& output : outputs) tensors.push_back(output.data());
        vinotap_run(static_cast<const uint8_t*>(inputs.back().data()), tensors.data(), rows);
        return true;
    }

private:
    std::vector<int64_t> input_widths_, output_widths_;
};

}  // namespace

OPENVINO_CREATE_EXTENSIONS(std::vector<ov::Extension::Ptr>({std::make_shared<ov::OpExtension<NativeProgram>>()}));
