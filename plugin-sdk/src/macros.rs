//! The macros that export a type as a plugin. One crate may export one type of each kind.

/// Exports a [`Dataset`](crate::Dataset).
#[macro_export]
macro_rules! dataset {
    ($plugin:ty) => {
        $crate::export_kind!($plugin, Dataset, dataset);
    };
}

/// Exports a [`Transform`](crate::Transform).
#[macro_export]
macro_rules! transform {
    ($plugin:ty) => {
        $crate::export_kind!($plugin, Transform, transform);
    };
}

/// Exports a [`Sampler`](crate::Sampler).
#[macro_export]
macro_rules! sampler {
    ($plugin:ty) => {
        $crate::export_kind!($plugin, Sampler, sampler);
    };
}

/// Exports a [`Model`](crate::Model).
#[macro_export]
macro_rules! model {
    ($plugin:ty) => {
        $crate::export_kind!($plugin, Model, model);
    };
}

/// Exports a [`GraphLoss`](crate::GraphLoss).
#[macro_export]
macro_rules! graph_loss {
    ($plugin:ty) => {
        $crate::export_kind!($plugin, GraphLoss, loss);
    };
}

/// Exports a [`SandboxLoss`](crate::SandboxLoss).
#[macro_export]
macro_rules! sandbox_loss {
    ($plugin:ty) => {
        $crate::export_kind!($plugin, SandboxLoss, loss);
    };
}

/// Exports a [`Metric`](crate::Metric).
#[macro_export]
macro_rules! metric {
    ($plugin:ty) => {
        $crate::export_kind!($plugin, Metric, metric);
    };
}

/// Exports a [`Scheduler`](crate::Scheduler).
#[macro_export]
macro_rules! scheduler {
    ($plugin:ty) => {
        $crate::export_kind!($plugin, Scheduler, scheduler);
    };
}

#[cfg(target_arch = "wasm32")]
#[doc(hidden)]
#[macro_export]
macro_rules! export_kind {
    ($plugin:ty, $kind:ident, $world:ident) => {
        const _: () = {
            type ExportedPlugin = $crate::abi::exports::$kind<$plugin>;
            $crate::abi::worlds::$world::export!(
                ExportedPlugin with_types_in $crate::abi::worlds::$world
            );
        };
    };
}

/// Natively there is nothing to export, but the type is still checked and counts as used.
#[cfg(not(target_arch = "wasm32"))]
#[doc(hidden)]
#[macro_export]
macro_rules! export_kind {
    ($plugin:ty, $kind:ident, $world:ident) => {
        const _: () = {
            const fn implements<Kind: $crate::$kind>() {}
            implements::<$plugin>();
        };
    };
}
