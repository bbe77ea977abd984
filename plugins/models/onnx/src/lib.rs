//! The plugin is all in `../import`, a library, so that the engine's tests can link it too.

trainer_sdk::model!(trainer_onnx::Onnx);
