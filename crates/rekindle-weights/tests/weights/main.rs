//! Downloads from a mock of the hub, and the example that fine-tunes a Llama. The tests of exports
//! need a training loop, and are with the facade's.

mod finetune_llama;
mod hub;
mod mock_hub;
