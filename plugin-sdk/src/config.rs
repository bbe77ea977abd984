//! A plugin's table as a Rust type.

use std::borrow::Cow;
use std::fmt;

use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::de::value::{SeqDeserializer, StrDeserializer};
use serde::de::{self, DeserializeOwned, DeserializeSeed, IntoDeserializer, Visitor};
use serde::{Deserialize, Deserializer, Serialize, forward_to_deserialize_any};
use serde_json::{Value as Json, json};
use serde_path_to_error::Segment;

use crate::{Error, Result};

/// A type that a plugin's table can be read as: derive `Deserialize` and `JsonSchema`.
///
/// `trainer plugin inspect` shows each field's doc comment as the key's meaning, and its
/// `#[serde(default)]` as the default. Give a required key a `#[schemars(example = ..)]`, so that
/// `trainer plugin check` can open the plugin without a config.
pub trait Table: DeserializeOwned + JsonSchema {}

impl<T: DeserializeOwned + JsonSchema> Table for T {}

/// A table's JSON Schema, as the host asks for it.
///
/// ```
/// use trainer_sdk::prelude::*;
///
/// #[derive(Deserialize, JsonSchema)]
/// struct Config {
///     /// Units in the layer.
///     width: u32,
/// }
///
/// let schema = trainer_sdk::config::schema::<Config>();
/// assert_eq!(schema["properties"]["width"]["description"], "Units in the layer.");
/// ```
pub fn schema<T: JsonSchema>() -> Json {
    let settings = SchemaSettings::draft2020_12().with(|it| it.inline_subschemas = true);
    let schema = T::json_schema(&mut settings.into_generator()).to_value();
    // `()` reads an empty table.
    if schema["type"] == "null" { json!({ "type": "object", "properties": {} }) } else { schema }
}

/// Reads a table from its JSON form. `()` reads a table that must be empty.
///
/// A key that a struct does not have is an error, with or without `deny_unknown_fields`, unless
/// the struct uses `flatten` or is inside an enum.
///
/// ```
/// #[derive(Debug, serde::Deserialize)]
/// struct Config {
///     width: u32,
/// }
///
/// let error = trainer_sdk::config::parse::<Config>(r#"{"widht": 3}"#).unwrap_err();
/// assert_eq!(error.message, "unknown field `widht`, expected one of `width`");
/// assert_eq!(error.key.as_deref(), Some("widht"));
/// ```
pub fn parse<T: DeserializeOwned>(json: &str) -> Result<T> {
    serde_path_to_error::deserialize(Strict(serde_json::from_str(json)?)).map_err(|error| {
        // An element of a list has no key of its own, so the list is blamed.
        let keys = error.path().iter().map_while(|segment| match segment {
            Segment::Map { key } => Some(key.as_str()),
            _ => None,
        });
        let (message, path) = (error.inner().to_string(), keys.collect::<Vec<_>>().join("."));
        // A unit is refused without a visit to its keys, which leaves the path empty.
        let unknown = || Some(message.strip_prefix("unknown field `")?.split_once("`, ")?.0.into());
        Error { key: if path.is_empty() { unknown() } else { Some(path) }, message }
    })
}

/// A list that may be written as its only element: `mean = 0.5` or `mean = [0.5, 0.4, 0.4]`.
#[derive(Clone, Debug, PartialEq)]
pub struct OneOrMany<T>(pub Vec<T>);

impl<T: Serialize> Serialize for OneOrMany<T> {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match &self.0[..] {
            [one] => one.serialize(serializer),
            many => many.serialize(serializer),
        }
    }
}

impl<T: JsonSchema> JsonSchema for OneOrMany<T> {
    fn schema_name() -> Cow<'static, str> {
        format!("OneOrMany_{}", T::schema_name()).into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        json_schema!({ "anyOf": [generator.subschema_for::<T>(), Vec::<T>::json_schema(generator)] })
    }
}

impl<'de, T: DeserializeOwned> Deserialize<'de> for OneOrMany<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let list = match Json::deserialize(deserializer)? {
            list @ Json::Array(_) => list,
            one => Json::Array(vec![one]),
        };
        Vec::deserialize(Strict(list)).map(Self).map_err(de::Error::custom)
    }
}

type Parsed<T> = Result<T, serde_json::Error>;

/// Words the error the same way for any number of names, so that the host can suggest one.
fn check_name(noun: &str, name: &str, known: &[&str]) -> Parsed<()> {
    let refuse = |hint: fmt::Arguments<'_>| {
        Err(de::Error::custom(format_args!("unknown {noun} `{name}`, {hint}")))
    };
    match known {
        [] => refuse(format_args!("there are no {noun}s")),
        _ if known.contains(&name) => Ok(()),
        _ => refuse(format_args!("expected one of `{}`", known.join("`, `"))),
    }
}

/// A JSON value that refuses unknown keys.
struct Strict(Json);

impl<'de> IntoDeserializer<'de, serde_json::Error> for Strict {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

impl<'de> Deserializer<'de> for Strict {
    type Error = serde_json::Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Parsed<V::Value> {
        match self.0 {
            Json::Object(table) => visitor.visit_map(Entries::new(table, None)),
            Json::Array(list) => {
                SeqDeserializer::new(list.into_iter().map(Strict)).deserialize_any(visitor)
            }
            plain => plain.deserialize_any(visitor),
        }
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _name: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Parsed<V::Value> {
        match self.0 {
            Json::Object(table) => visitor.visit_map(Entries::new(table, Some(fields))),
            _ => self.deserialize_any(visitor),
        }
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        name: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Parsed<V::Value> {
        if let Json::String(variant) = &self.0 {
            check_name("variant", variant, variants)?;
        }
        self.0.deserialize_enum(name, variants, visitor)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Parsed<V::Value> {
        if self.0.is_null() { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _name: &'static str,
        visitor: V,
    ) -> Parsed<V::Value> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_unit<V: Visitor<'de>>(self, visitor: V) -> Parsed<V::Value> {
        match self.0 {
            Json::Object(table) => {
                table.keys().try_for_each(|key| check_name("field", key, &[]))?;
                visitor.visit_unit()
            }
            other => other.deserialize_unit(visitor),
        }
    }

    fn deserialize_unit_struct<V: Visitor<'de>>(
        self,
        _name: &'static str,
        visitor: V,
    ) -> Parsed<V::Value> {
        self.deserialize_unit(visitor)
    }

    forward_to_deserialize_any! {
        bool i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64 char str string bytes byte_buf
        seq tuple tuple_struct map identifier ignored_any
    }
}

/// The entries of a table, and the keys it may have if it is a struct.
struct Entries {
    entries: serde_json::map::IntoIter,
    fields: Option<&'static [&'static str]>,
    value: Json,
}

impl Entries {
    fn new(table: serde_json::Map<String, Json>, fields: Option<&'static [&'static str]>) -> Self {
        Self { entries: table.into_iter(), fields, value: Json::Null }
    }
}

impl<'de> de::MapAccess<'de> for Entries {
    type Error = serde_json::Error;

    fn next_key_seed<K: DeserializeSeed<'de>>(&mut self, seed: K) -> Parsed<Option<K::Value>> {
        let Some((key, value)) = self.entries.next() else { return Ok(None) };
        self.value = value;
        // The seed sees the key before the check, because that is how the error gets its path.
        let seen = seed.deserialize(StrDeserializer::new(&key));
        if let Some(fields) = self.fields {
            check_name("field", &key, fields)?;
        }
        seen.map(Some)
    }

    fn next_value_seed<V: DeserializeSeed<'de>>(&mut self, seed: V) -> Parsed<V::Value> {
        seed.deserialize(Strict(self.value.take()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Debug, Default, PartialEq, Deserialize)]
    #[serde(default)]
    struct Config {
        sizes: Vec<u8>,
        inner: Option<Box<Config>>,
        side: Option<Side>,
    }

    #[derive(Debug, PartialEq, Deserialize)]
    enum Side {
        Left,
        Right,
    }

    #[test]
    fn errors_name_the_key_at_fault() {
        let fields = "unknown field `size`, expected one of `sizes`, `inner`, `side`";
        for (json, key, message) in [
            (r#"{"inner": {"size": 1}}"#, "inner.size", fields),
            (r#"{"sizes": [1, -1]}"#, "sizes", "invalid value: integer `-1`, expected u8"),
            (r#"{"side": "Up"}"#, "side", "unknown variant `Up`, expected one of `Left`, `Right`"),
        ] {
            assert_eq!(parse::<Config>(json), Err(Error::config(key, message)));
        }
    }

    #[test]
    fn a_plugin_without_settings_takes_no_keys() {
        assert_eq!(parse::<()>("{}"), Ok(()));
        let refusal = Error::config("seed", "unknown field `seed`, there are no fields");
        assert_eq!(parse::<()>(r#"{"seed": 1}"#), Err(refusal));
    }
}
