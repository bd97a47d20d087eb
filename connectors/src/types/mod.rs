//! How Postgres types map to Arrow's. A value arrives exactly, or the error names its column.

mod decode;
mod encode;
mod numeric;
mod wire;

use datafusion::arrow::datatypes::{
    DECIMAL128_MAX_PRECISION, DECIMAL256_MAX_PRECISION, DataType, Field, IntervalUnit, TimeUnit,
};
use tokio_postgres::types::{Kind, Type};

pub(crate) use decode::{Decoder, decoder};
pub(crate) use encode::{Encoder, encoder};
pub(crate) use wire::{COPY_HEADER, COPY_TRAILER, Cursor, Fault, MALFORMED};

use crate::sql::quote_name;

/// Postgres counts from 2000 and Arrow from 1970.
const EPOCH_DAYS: i32 = 10_957;
const MICROS_PER_DAY: i64 = 86_400_000_000;
const EPOCH_MICROS: i64 = EPOCH_DAYS as i64 * MICROS_PER_DAY;

/// For `numeric` without a precision. Quotients and averages fit, and so does a product of two.
const UNCONSTRAINED_NUMERIC: Scalar = Scalar::Decimal { precision: DECIMAL256_MAX_PRECISION, scale: 30 };

/// The type of a column, or of its elements if it is an array.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Scalar {
    Bool,
    Int16,
    Int32,
    Int64,
    Float32,
    Float64,
    Decimal {
        precision: u8,
        scale: i8,
    },
    Bytea,
    Date,
    Time,
    Timestamp,
    Timestamptz,
    Interval,
    Uuid,
    Text,
    /// Its binary form is its text, but it has its own operators or none: enums, `char(n)`, `json`.
    TextLike,
    Jsonb,
    /// The server casts it to and from text.
    Other,
}

impl Scalar {
    fn new(pg_type: &Type, modifier: i32) -> Self {
        match *pg_type {
            Type::BOOL => Self::Bool,
            Type::INT2 => Self::Int16,
            Type::INT4 => Self::Int32,
            Type::INT8 => Self::Int64,
            Type::FLOAT4 => Self::Float32,
            Type::FLOAT8 => Self::Float64,
            Type::NUMERIC => Self::numeric(modifier),
            Type::BYTEA => Self::Bytea,
            Type::DATE => Self::Date,
            Type::TIME => Self::Time,
            Type::TIMESTAMP => Self::Timestamp,
            Type::TIMESTAMPTZ => Self::Timestamptz,
            Type::INTERVAL => Self::Interval,
            Type::UUID => Self::Uuid,
            Type::TEXT | Type::VARCHAR => Self::Text,
            Type::BPCHAR | Type::NAME | Type::JSON => Self::TextLike,
            Type::JSONB => Self::Jsonb,
            _ => match pg_type.kind() {
                Kind::Enum(_) => Self::TextLike,
                Kind::Domain(base) => Self::new(base, modifier),
                _ => Self::Other,
            },
        }
    }

    fn numeric(modifier: i32) -> Self {
        let packed @ 0.. = modifier - 4 else {
            return UNCONSTRAINED_NUMERIC;
        };
        let (precision, scale) = (packed >> 16, ((packed & 0x7ff) ^ 1024) - 1024);
        // Parquet takes neither a negative scale nor one above the precision.
        let (precision, scale) = ((precision - scale.min(0)).max(scale), scale.max(0));
        match (u8::try_from(precision), i8::try_from(scale)) {
            (Ok(precision @ ..=DECIMAL256_MAX_PRECISION), Ok(scale)) => Self::Decimal { precision, scale },
            _ => Self::Other,
        }
    }

    fn data_type(self) -> DataType {
        match self {
            Self::Bool => DataType::Boolean,
            Self::Int16 => DataType::Int16,
            Self::Int32 => DataType::Int32,
            Self::Int64 => DataType::Int64,
            Self::Float32 => DataType::Float32,
            Self::Float64 => DataType::Float64,
            Self::Decimal { precision, scale } if precision <= DECIMAL128_MAX_PRECISION => {
                DataType::Decimal128(precision, scale)
            }
            Self::Decimal { precision, scale } => DataType::Decimal256(precision, scale),
            Self::Bytea => DataType::Binary,
            Self::Date => DataType::Date32,
            Self::Time => DataType::Time64(TimeUnit::Microsecond),
            Self::Timestamp => DataType::Timestamp(TimeUnit::Microsecond, None),
            Self::Timestamptz => DataType::Timestamp(TimeUnit::Microsecond, Some("UTC".into())),
            Self::Interval => DataType::Interval(IntervalUnit::MonthDayNano),
            Self::Uuid | Self::Text | Self::TextLike | Self::Jsonb | Self::Other => DataType::Utf8,
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Column {
    pub(crate) name: String,
    pub(crate) scalar: Scalar,
    /// The type of the elements, if the column is read as a list.
    element: Option<Type>,
    /// The column's type, or its base type if that is a domain.
    pg_type: Type,
}

impl Column {
    pub(crate) fn new(name: &str, pg_type: &Type, modifier: i32) -> Self {
        let element = match pg_type.kind() {
            // These two only resemble arrays.
            _ if [Type::INT2_VECTOR, Type::OID_VECTOR].contains(pg_type) => None,
            Kind::Array(element) => Some(element.clone()),
            _ => None,
        };
        Self {
            name: name.to_owned(),
            scalar: Scalar::new(element.as_ref().unwrap_or(pg_type), modifier),
            element,
            pg_type: pg_type.clone(),
        }
    }

    /// Gives up the Arrow type, so that any value can be read.
    pub(crate) fn read_as_text(&mut self) {
        self.scalar = Scalar::Other;
        self.element = None;
    }

    pub(crate) fn is_read_as_text(&self) -> bool {
        matches!((&self.scalar, &self.element), (Scalar::Other, None))
    }

    /// The column's type, unless it is an array.
    pub(crate) fn plain(&self) -> Option<Scalar> {
        self.element.is_none().then_some(self.scalar)
    }

    /// Whether its values can be any length, and so be stored out of line.
    pub(crate) fn is_unbounded(&self) -> bool {
        !matches!(self.plain(), Some(Scalar::Uuid | Scalar::Bool)) && !self.data_type().is_primitive()
    }

    pub(crate) fn has_type_of(&self, other: &Self) -> bool {
        self.pg_type.oid() == other.pg_type.oid()
    }

    pub(crate) fn data_type(&self) -> DataType {
        match self.element {
            Some(_) => DataType::new_list(self.scalar.data_type(), true),
            None => self.scalar.data_type(),
        }
    }

    /// Always nullable: children and foreign tables need not honour `NOT NULL`.
    pub(crate) fn field(&self) -> Field {
        Field::new(&self.name, self.data_type(), true)
    }

    pub(crate) fn quoted_name(&self) -> String {
        quote_name(&self.name)
    }

    /// The expression whose binary form the column's decoder takes.
    pub(crate) fn select_sql(&self) -> String {
        match self.scalar {
            Scalar::TextLike | Scalar::Jsonb | Scalar::Other => {
                format!("{}::{}", self.quoted_name(), self.text_type())
            }
            _ => self.quoted_name(),
        }
    }

    /// The type without a length, so that a cast to it cannot cut a value short.
    pub(crate) fn type_sql(&self) -> String {
        let (schema, name) = (self.pg_type.schema(), self.pg_type.name());
        format!("{}.{}", quote_name(schema), quote_name(name))
    }

    /// The type whose binary form the column's encoder gives.
    pub(crate) fn encoded_type_sql(&self) -> String {
        match self.scalar {
            Scalar::Other => self.text_type().to_owned(),
            _ => self.type_sql(),
        }
    }

    fn text_type(&self) -> &'static str {
        match self.element {
            Some(_) => "text[]",
            None => "text",
        }
    }
}
