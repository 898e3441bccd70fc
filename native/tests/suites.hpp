// Each suite runs those of its tests whose names contain `filter`.
#pragma once

#include <string_view>

namespace ringway::test::transport_suite {
void run_all(std::string_view filter);
}
namespace ringway::test::tcp_suite {
void run_all(std::string_view filter);
}
namespace ringway::test::engine_suite {
void run_all(std::string_view filter);
}
