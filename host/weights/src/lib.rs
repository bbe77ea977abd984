//! Starting weights, from safetensors and `torch.save` files, and from the Hugging Face hub.

mod hub;
mod pretrained;

pub use hub::HubFile;
pub use pretrained::shards::weights_in;
pub use pretrained::{Loaded, Pretrained, Rejection, Take};
