//! The minimum and the maximum of values with their indices.

use iccl_core::DataType::{self, I32, I64};
use iccl_core::ReduceOp::{Max, Min};
use iccl_reduce::Form::Element;
use iccl_reduce::Kernels;

use crate::buffers::{Case, Values};
use crate::reference::{all_ones, reduce, special_values, to_integer};

/// The value is the plain reduction's, and the index is the lowest of those that come with it.
pub(crate) fn pairs_of_special_values(kernels: Kernels) {
    for (&dtype, op) in DataType::INDEXED.iter().flat_map(|it| [(it, Max), (it, Min)]) {
        let plain = dtype.indexed_value().unwrap();
        let (ones, index_type) = (all_ones(plain), if plain.size() == 4 { I32 } else { I64 });
        let element = |value: u128, index: u64| u128::from(index) << (8 * plain.size()) | value;
        let value_of = |values: Vec<u64>| reduce(plain, op, &[values], 2);
        let (mut inputs, mut expected) = ([Values::new(), Values::new()], Values::new());
        let values = special_values(plain);
        for (&left, &right) in values.iter().flat_map(|a| values.iter().map(move |b| (a, b))) {
            for indices in [[0, 1], [1, 0], [0, ones], [ones / 2, ones / 2 + 1]] {
                let pairs = [(left, indices[0]), (right, indices[1])];
                for (input, (value, index)) in inputs.iter_mut().zip(pairs) {
                    input.push(element(value.into(), index));
                }
                let value = value_of(vec![left, right]);
                let winners = pairs.into_iter().filter(|it| value_of(vec![it.0]) == value);
                let index = winners.map(|it| it.1).min_by_key(|&it| to_integer(index_type, it));
                expected.push(element(value, index.unwrap()));
            }
        }
        // The last few elements take the scalar path.
        for len in [expected.len(), expected.len() - 1] {
            let inputs = inputs.each_ref().map(|input| input[..len].to_vec());
            let result = Case::new(kernels, dtype, op).run(Element, Element, &inputs, 2);
            let wrong = (0..len).find(|&at| result[at] != expected[at]);
            let wrong = wrong.map(|at| [inputs[0][at], inputs[1][at], result[at]]);
            assert!(wrong.is_none(), "{dtype} {op}: the operands and the result are {wrong:x?}");
        }
    }
}
