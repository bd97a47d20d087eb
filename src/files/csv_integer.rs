//! Reading text as an integer only where that loses nothing.

use std::sync::Arc;

use datafusion::arrow::array::{Array, AsArray, Int64Array};
use datafusion::arrow::datatypes::DataType;
use datafusion::common::{Column, Result, exec_datafusion_err};
use datafusion::logical_expr::{
    ColumnarValue, Expr, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility,
};

/// The integer, if writing it gives `text` again, apart from padding.
pub(super) fn exact_integer(text: &str) -> Option<i64> {
    let text = text.trim_ascii();
    text.parse().ok().filter(|_| matches!(text.as_bytes(), [b'0'] | [b'1'..=b'9', ..] | [b'-', b'1'..=b'9', ..]))
}

pub(super) fn to_integer(column: Column) -> Expr {
    ScalarUDF::from(CsvInteger::new(column.name.clone())).call(vec![Expr::Column(column)])
}

/// The function that reads a CSV column whose type was inferred as integer. It is in no registry, so a
/// program that serializes plans must carry it itself.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct CsvInteger {
    column: String,
    signature: Signature,
}

impl CsvInteger {
    /// Its name in a plan.
    pub const NAME: &str = "csv_integer";

    /// The function for the column with this name.
    pub fn new(column: String) -> Self {
        Self { column, signature: Signature::exact(vec![DataType::Utf8View], Volatility::Immutable) }
    }

    /// The name that its errors give.
    pub fn column(&self) -> &str {
        &self.column
    }
}

impl ScalarUDFImpl for CsvInteger {
    fn name(&self) -> &str {
        Self::NAME
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, _arguments: &[DataType]) -> Result<DataType> {
        Ok(DataType::Int64)
    }

    fn invoke_with_args(&self, arguments: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let (name, values) = (&self.column, &arguments.args);
        let texts = &ColumnarValue::values_to_arrays(values)?[0];
        let integer = |text: &str| {
            exact_integer(text).ok_or_else(|| {
                exec_datafusion_err!(
                    "CSV column '{name}' began with integers and goes on with '{text}': declare its type, as in \
                     CREATE EXTERNAL TABLE t (\"{name}\" VARCHAR, …) STORED AS CSV, or raise 'format.schema_infer_max_rec'"
                )
            })
        };
        let mut integers = Vec::with_capacity(texts.len());
        for text in texts.as_string_view() {
            integers.push(text.map_or(Ok(0), integer)?);
        }
        Ok(ColumnarValue::Array(Arc::new(Int64Array::new(integers.into(), texts.nulls().cloned()))))
    }
}
