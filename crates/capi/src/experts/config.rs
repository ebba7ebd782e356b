//! The configuration of an expert group and of a layer.

use std::ffi::c_int;

use bytemuck::{Pod, Zeroable};
use comm::experts::{GroupConfig, Layer};
use iccl_ffi::arguments::unsigned;
use iccl_ffi::error::{CError, Outcome};
use iccl_ffi::operation::DataTypeCode;

use crate::infinicclDataType_t;
use crate::versioned::Versioned;

/// The settings of an expert group, which must be the same on all ranks. Initialise this with
/// `INFINICCL_EP_GROUP_CONFIG_INIT`.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct infinicclEpGroupConfig_t {
    /// The size of this struct as the program was compiled. 0 means that it ends with `zero_copy`.
    pub struct_size: usize,
    /// The number of ranks in the communicator.
    pub ep_size: c_int,
    /// The total number of experts, which are divided evenly over the ranks in order.
    pub num_experts: c_int,
    /// The maximum number of tokens that a rank dispatches at once.
    pub max_tokens_per_rank: c_int,
    /// The capacity: the number of rows in every receive buffer, including padding. If it is 0, the
    /// group is eager, and `infinicclEpPlanRows` tells after each prepare how many rows are needed.
    pub max_recv_tokens_per_rank: c_int,
    /// The number of elements in a token.
    pub hidden_dim: c_int,
    /// The maximum number of a GPU's multiprocessors that the library's kernels use, or 0 for no
    /// limit.
    pub num_comm_sms: c_int,
    /// The widest element type that any token has.
    pub max_token_dtype: infinicclDataType_t,
    /// If nonzero, combine sends rows without packing them, and peers read them directly if they
    /// were allocated with `infinicclMemAlloc`. This requires a capacity.
    pub zero_copy: c_int,
    /// The maximum number of experts that a token selects in any layer, or 0. An eager group must
    /// set this.
    pub num_topk: c_int,
    /// If nonzero, selections whose rows exceed the capacity are dropped, as if they were -1.
    /// Otherwise they are an error. This requires a capacity.
    pub drop_on_overflow: c_int,
}

impl Versioned for infinicclEpGroupConfig_t {
    const BASE_SIZE: usize = 40;
}

/// The settings of a plan, which must be the same on all ranks. Initialise this with
/// `INFINICCL_EP_LAYER_CONFIG_INIT`.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct infinicclEpLayerConfig_t {
    /// The size of this struct as the program was compiled, or 0.
    pub struct_size: usize,
    /// The number of experts that each token selects.
    pub top_k: c_int,
    /// Padding, which is ignored.
    pub unused: c_int,
    /// Each expert's rows are padded to a multiple of this power of two. 0 means 1.
    pub dispatch_output_per_expert_alignment: usize,
}

impl Versioned for infinicclEpLayerConfig_t {
    const BASE_SIZE: usize = 24;
}

const _: () = assert!(
    size_of::<infinicclEpGroupConfig_t>() == 48 && size_of::<infinicclEpLayerConfig_t>() == 24
);

impl infinicclEpGroupConfig_t {
    /// Converts this to the config for a communicator of `ranks` ranks.
    pub(super) fn check(&self, ranks: usize) -> Outcome<GroupConfig> {
        if usize::try_from(self.ep_size) != Ok(ranks) {
            let problem = format_args!("is {}, but `comm` has {ranks} ranks", self.ep_size);
            return Err(CError::argument("config->ep_size", problem));
        }
        let mut config = GroupConfig::new(
            unsigned("config->num_experts", self.num_experts)?,
            unsigned("config->max_tokens_per_rank", self.max_tokens_per_rank)?,
            unsigned("config->hidden_dim", self.hidden_dim)?,
            self.max_token_dtype.check().map_err(|it| it.context("`config->max_token_dtype`"))?,
        );
        let optional: [(_, _, fn(_, _) -> _); 3] = [
            (
                "config->max_recv_tokens_per_rank",
                self.max_recv_tokens_per_rank,
                GroupConfig::capacity,
            ),
            ("config->num_comm_sms", self.num_comm_sms, GroupConfig::multiprocessors),
            ("config->num_topk", self.num_topk, GroupConfig::top_k),
        ];
        for (name, value, set) in optional.into_iter().filter(|field| field.1 != 0) {
            config = set(config, unsigned(name, value)?);
        }
        Ok(config.zero_copy(self.zero_copy != 0).drop_on_overflow(self.drop_on_overflow != 0))
    }
}

/// Reads the layer from a caller's struct.
///
/// # Safety
///
/// As for [`Versioned::read`].
pub(super) unsafe fn read_layer(layer: *const infinicclEpLayerConfig_t) -> Outcome<Layer> {
    // SAFETY: the caller passes a `layer` with as many readable bytes as it claims.
    let layer = unsafe { infinicclEpLayerConfig_t::read("layer", layer) }?;
    let top_k = unsigned("layer->top_k", layer.top_k)?;
    Ok(Layer::new(top_k).alignment(layer.dispatch_output_per_expert_alignment))
}

/// Converts an error in a group's config, and names the C field.
pub(super) fn group_field(error: comm::Error) -> CError {
    let field = match error.argument() {
        Some("experts") => "num_experts",
        Some("max_tokens") => "max_tokens_per_rank",
        Some("capacity") => "max_recv_tokens_per_rank",
        Some("hidden") => "hidden_dim",
        Some("multiprocessors") => "num_comm_sms",
        Some("top_k") => "num_topk",
        Some(same) => same,
        None => return error.into(),
    };
    CError::renamed(&error, &format!("config->{field}"))
}

/// Converts an error in a layer's config, and names the C field.
pub(super) fn layer_field(error: comm::Error) -> CError {
    match error.argument() {
        Some("top_k") => CError::renamed(&error, "layer->top_k"),
        Some("alignment") => CError::renamed(&error, "layer->dispatch_output_per_expert_alignment"),
        _ => error.into(),
    }
}
